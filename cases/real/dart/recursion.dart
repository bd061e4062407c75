// Direct and mutual recursion, and frameless leaves.

@pragma('vm:never-inline')
int leaf(int a, int b) => a * 3 + b;

@pragma('vm:never-inline')
int fibonacci(int n) => n < 2 ? leaf(0, n) : fibonacci(n - 1) + fibonacci(n - 2);

@pragma('vm:never-inline')
bool isEven(int n) => n == 0 || isOdd(n - 1);

@pragma('vm:never-inline')
bool isOdd(int n) => n != 0 && isEven(n - 1);

class Tree {
  final Tree? left, right;
  Tree(int depth)
      : left = depth > 0 ? Tree(depth - 1) : null,
        right = depth > 0 ? Tree(depth - 1) : null;

  int get size => 1 + (left?.size ?? 0) + (right?.size ?? 0);
}

@pragma('vm:never-inline')
int workload(int seed) => fibonacci(12 + seed) + (isEven(40 + seed) ? 1 : 0) + Tree(6 + seed).size;

void main(List<String> arguments) => print(workload(arguments.length));
