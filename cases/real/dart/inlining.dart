// Waits beneath inlined functions until its input ends, then prints its own stack.

import 'dart:io';

@pragma('vm:never-inline')
void report() {
  print('ready');
  stdin.readLineSync();
  print(StackTrace.current);
}

@pragma('vm:prefer-inline')
void inner() {
  report();
}

class Layer {
  @pragma('vm:prefer-inline')
  void outer() {
    inner();
  }
}

@pragma('vm:never-inline')
void workload(int depth) {
  if (depth > 0) return workload(depth - 1);
  Layer().outer();
}

void main(List<String> arguments) {
  workload(2 + arguments.length);
}
