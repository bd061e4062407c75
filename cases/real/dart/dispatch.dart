// Dynamic calls whose sites go from unlinked through monomorphic to megamorphic,
// virtual calls, type tests and noSuchMethod.

abstract class Shape {
  num area();
}

class Square extends Shape {
  final int side;
  Square(this.side);
  num area() => side * side;
}

class Circle extends Shape {
  final double radius;
  Circle(this.radius);
  num area() => 3.14 * radius * radius;
}

class Duck {
  num area() => 1;
}

class Field {
  num area() => 2;
}

class Room {
  num area() => 3;
}

class Box<T> {
  num area() => 4;
}

class Ghost {
  noSuchMethod(Invocation invocation) => 5;
}

@pragma('vm:never-inline')
num dynamicArea(dynamic thing) => thing.area();

@pragma('vm:never-inline')
num virtualArea(Shape shape) => shape.area();

@pragma('vm:never-inline')
int count<T>(List<Object> things) => things.where((thing) => thing is T).length;

@pragma('vm:never-inline')
num workload(int seed) {
  final things = <Object>[Duck(), Square(seed), Circle(seed + 1), Field(), Room(), Box<int>(), Ghost()];
  num total = count<Box<num>>(things) + count<Shape>(things);
  for (final thing in things) {
    for (var round = 0; round < 3; round++) {
      total += dynamicArea(thing) + (thing is Shape ? virtualArea(thing) : 0);
    }
  }
  return total;
}

void main(List<String> arguments) => print(workload(arguments.length));
