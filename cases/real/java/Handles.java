import java.lang.invoke.MethodHandle;
import java.lang.invoke.MethodHandles;
import java.lang.invoke.MethodType;
import java.util.function.IntUnaryOperator;

/** Lambdas, and method handles that are not constants, so that their linkers run. */
public class Handles {
    interface Counter { int next(int n); }

    static volatile long sink;

    static int twice(int n) { return 2 * n; }
    static int add(int a, int b) { return a + b; }
    int own(int n) { return n ^ 5; }

    static int round(MethodHandle[] handles, IntUnaryOperator[] lambdas, int n) throws Throwable {
        int value = n;
        for (MethodHandle handle : handles) {
            value = (int) handle.invokeExact(value);
        }
        for (IntUnaryOperator lambda : lambdas) {
            value = lambda.applyAsInt(value);
        }
        return value;
    }

    public static void main(String[] arguments) throws Throwable {
        MethodHandles.Lookup lookup = MethodHandles.lookup();
        MethodType unary = MethodType.methodType(int.class, int.class);
        MethodHandle twice = lookup.findStatic(Handles.class, "twice", unary);
        MethodHandle add = lookup.findStatic(Handles.class, "add", unary.appendParameterTypes(int.class));
        Counter counter = n -> n + 1;
        MethodHandle[] handles = {
            twice,
            MethodHandles.insertArguments(add, 0, 7),
            MethodHandles.filterReturnValue(twice, twice),
            lookup.findVirtual(Handles.class, "own", unary).bindTo(new Handles()),
            lookup.findVirtual(Counter.class, "next", unary).bindTo(counter),
        };
        int captured = arguments.length;
        IntUnaryOperator shift = n -> n >> 1;
        IntUnaryOperator[] lambdas = {Handles::twice, n -> n + captured, shift, shift.andThen(Math::abs)};
        for (int n = 0; ; n++) {
            sink = round(handles, lambdas, n);
        }
    }
}
