// Functions that suspend and resume: async, async* and sync*, and an error that
// arrives while one is suspended.

Iterable<int> countDown(int from) sync* {
  if (from == 0) return;
  yield from;
  yield* countDown(from - 1);
}

Stream<int> squares(int count) async* {
  for (final value in countDown(count)) {
    yield await twice(value) * value ~/ 2;
  }
}

@pragma('vm:never-inline')
Future<int> twice(int value) async {
  await null;
  return 2 * value;
}

@pragma('vm:never-inline')
Future<int> failing() async {
  await twice(1);
  throw StateError('late');
}

@pragma('vm:never-inline')
Future<int> workload(int seed) async {
  var total = 0;
  await for (final square in squares(3 + seed)) {
    total += square;
  }
  try {
    await failing();
  } on StateError {
    total++;
  }
  return total;
}

void main(List<String> arguments) async => print(await workload(arguments.length));
