// Throws through several frames, finally, rethrow, and errors that the VM raises.

var cleanups = 0;

@pragma('vm:never-inline')
int descend(int depth) {
  if (depth == 0) throw FormatException('bottom');
  return descend(depth - 1) + 1;
}

@pragma('vm:never-inline')
int guarded(int depth) {
  try {
    return descend(depth);
  } on StateError {
    return -1;
  } finally {
    cleanups++;
  }
}

@pragma('vm:never-inline')
int element(List<int> list, int index) => list[index];

@pragma('vm:never-inline')
int unwrap(int? value) => value!;

@pragma('vm:never-inline')
int workload(int seed) {
  var caught = 0;
  final attempts = <int Function()>[
    () => guarded(3 + seed),
    () => element([1, 2, seed], 5 + seed),
    () => unwrap(seed > 100 ? seed : null),
    () => 7 ~/ seed,
  ];
  for (final attempt in attempts) {
    try {
      attempt();
    } catch (error) {
      caught++;
    }
  }
  try {
    throw seed;
  } on int {
    return caught + cleanups;
  }
}

void main(List<String> arguments) => print(workload(arguments.length));
