// A callback from C throws. The exception lands in the frame that C has called, which
// holds three frame records.

import 'dart:ffi';

typedef Comparison = Int32 Function(Pointer<Void>, Pointer<Void>);
typedef Comparer = Pointer<NativeFunction<Comparison>>;

final bsearch = DynamicLibrary.process().lookupFunction<
    IntPtr Function(IntPtr, IntPtr, IntPtr, IntPtr, Comparer),
    int Function(int, int, int, int, Comparer)>('bsearch');

int refuse(Pointer<Void> key, Pointer<Void> element) => throw StateError('no order');

// The search only computes addresses, so any number will do for its array.
@pragma('vm:never-inline')
int workload(int seed) => bsearch(seed, 4096, 1, 1, Pointer.fromFunction<Comparison>(refuse, 0));

void main(List<String> arguments) => print(workload(arguments.length));
