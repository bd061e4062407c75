// Maps, sorting, JSON and big integers: intrinsics, allocation and write barriers.

import 'dart:convert';

// A large list is old from its birth, so storing a new object in it takes the write barrier.
final archive = List<Object?>.filled(100000, null);

@pragma('vm:never-inline')
String workload(int seed) {
  final people = [
    for (var id = seed; id < seed + 10; id++)
      {
        'name': 'person ${id * 7 % 10}',
        'height': 1.5 + id / 16,
        'tags': {id % 3, id % 5}.toList()
      }
  ];
  people.sort((a, b) => '${a['name']}'.compareTo('${b['name']}'));
  final copy = jsonDecode(jsonEncode(people)) as List;
  for (var index = 0; index < copy.length; index++) {
    archive[index * 1000] = copy[index];
  }
  return '${archive[1000]} ${BigInt.from(seed + 7).pow(60) % BigInt.parse('1000000007000000009')}';
}

void main(List<String> arguments) {
  archive[0] = arguments;
  print(workload(arguments.length));
}
