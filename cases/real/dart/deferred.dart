// Has a second loading unit, if the compiler is asked to split it.

import 'recursion.dart' deferred as later;

void main(List<String> arguments) async {
  await later.loadLibrary();
  print(later.workload(arguments.length));
}
