/** Virtual and interface calls with more targets than an inline cache holds. */
public class Calls {
    interface Shape { int area(int scale); }

    abstract static class Base implements Shape {
        abstract int sides();
        @Override public int area(int scale) { return scale * sides() + 1; }
    }

    static class Triangle extends Base { @Override int sides() { return 3; } }
    static class Square extends Base { @Override int sides() { return 4; } }
    static class Pentagon extends Base { @Override int sides() { return 5; } }

    static class Circle extends Base {
        @Override int sides() { return 0; }
        @Override public int area(int scale) { return 3 * scale * scale; }
    }

    static final Shape[] SHAPES = {new Triangle(), new Square(), new Pentagon(), new Circle()};
    static final int[] FROM = new int[40], TO = new int[40];
    static volatile long sink;

    static int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }

    /** Has arguments on the stack. A test keeps it interpreted, to reach both adapters. */
    static long spread(long a, int b, long c, int d, int e, int f, double g, int h, int i, Shape shape) {
        return gather(a, b, c, d, e, f, h, i, (int) g) + shape.area(b);
    }

    static long gather(long a, int b, long c, int d, int e, int f, int g, int h, int i) {
        return a + b + c + d + e + f + g + h + i;
    }

    static synchronized long round(int n) {
        long sum = fibonacci(4 + (n & 1));
        for (Shape shape : SHAPES) {
            sum += shape.area(n) + ((Base) shape).sides();
        }
        System.arraycopy(FROM, n & 7, TO, 0, 9 + (n & 15));
        return sum + spread(sum, n, 3, 4, 5, 6, 7.0, 8, 9, SHAPES[n & 3]) + TO[0];
    }

    public static void main(String[] arguments) {
        for (int n = 0; ; n++) {
            sink = round(n);
        }
    }
}
