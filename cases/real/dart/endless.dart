// Runs for ever, at the bottom of recursions that end in throws. A trace that starts
// late sees them land in frames that it never saw being built.

@pragma('vm:never-inline')
int spin(int rounds) {
  var sum = 0;
  for (var round = 0; round < rounds; round++) {
    sum ^= round * round;
  }
  if (sum >= 0) throw sum;
  return sum;
}

@pragma('vm:never-inline')
int descend(int depth) {
  if (depth == 0) return spin(50);
  if (depth % 3 != 0) return descend(depth - 1) + 1;
  try {
    return descend(depth - 1);
  } on int {
    rethrow;
  }
}

void main() {
  for (;;) {
    try {
      descend(7);
    } on int {
      continue;
    }
  }
}
