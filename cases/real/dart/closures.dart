// Closures that capture, tear-offs, and optional and generic parameters.

@pragma('vm:never-inline')
int Function() counter(int step) {
  var total = 0;
  return () => total += step;
}

@pragma('vm:never-inline')
C Function(A) compose<A, B, C>(B Function(A) first, C Function(B) second) => (a) => second(first(a));

@pragma('vm:never-inline')
int scale(int value, {int by = 2, int plus = 0}) => value * by + plus;

class Account {
  double balance = 0;
  void add(num amount) => balance += amount;
}

@pragma('vm:never-inline')
String workload(int seed) {
  final account = Account();
  final counters = [for (var step = 1; step < 6; step++) counter(step + seed)];
  final describe = compose<int, int, String>(scale, (value) => '<$value>');
  final text = StringBuffer();
  for (var round = 0; round < 8; round++) {
    counters.map((next) => next()).where((value) => value.isOdd).forEach(account.add);
    text.write(describe(round));
  }
  return '$text ${account.balance} ${Function.apply(scale, [seed], {#plus: 4})}';
}

void main(List<String> arguments) => print(workload(arguments.length));
