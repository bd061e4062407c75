// Calls into the C library, as leaves and not, and a callback from it.

import 'dart:ffi';

typedef Comparison = Int32 Function(Pointer<Int32>, Pointer<Int32>);
typedef Comparer = Pointer<NativeFunction<Comparison>>;

final libc = DynamicLibrary.process();
final malloc = libc.lookupFunction<Pointer<Int32> Function(IntPtr), Pointer<Int32> Function(int)>('malloc');
final labs = libc.lookupFunction<IntPtr Function(IntPtr), int Function(int)>('labs', isLeaf: true);
final qsort = libc.lookupFunction<Void Function(Pointer<Int32>, IntPtr, IntPtr, Comparer),
    void Function(Pointer<Int32>, int, int, Comparer)>('qsort');

int byMagnitude(Pointer<Int32> a, Pointer<Int32> b) => labs(a.value) - labs(b.value);

@pragma('vm:never-inline')
List<int> workload(int seed) {
  const length = 12;
  final numbers = malloc(4 * length);
  for (var index = 0; index < length; index++) {
    numbers[index] = (index * 7 + seed) % length - 5;
  }
  qsort(numbers, length, 4, Pointer.fromFunction<Comparison>(byMagnitude, 0));
  return [for (var index = 0; index < length; index++) numbers[index]];
}

void main(List<String> arguments) => print(workload(arguments.length));
