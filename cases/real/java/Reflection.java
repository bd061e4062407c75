import java.lang.reflect.Constructor;
import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Method;
import java.lang.reflect.Proxy;
import java.util.function.IntSupplier;

/** Reflection and proxies, and native methods that call back into Java. */
public class Reflection {
    static volatile long sink;
    static final RuntimeException REFUSAL = new IllegalStateException();
    public int field;

    public Reflection(int field) { this.field = field; }

    public int sum(int a, long b) {
        if (a % 8 == 7) {
            throw REFUSAL;
        }
        return field + a + (int) b;
    }

    static int round(Constructor<Reflection> constructor, Method sum, IntSupplier proxy, int n) throws Exception {
        Reflection made = constructor.newInstance(n);
        int value = proxy.getAsInt() + Reflection.class.getField("field").getInt(made);
        try {
            return value + (Integer) sum.invoke(made, n, 2L);
        } catch (InvocationTargetException refused) {
            return value;
        }
    }

    public static void main(String[] arguments) throws Exception {
        Constructor<Reflection> constructor = Reflection.class.getConstructor(int.class);
        Method sum = Reflection.class.getMethod("sum", int.class, long.class);
        IntSupplier proxy = (IntSupplier) Proxy.newProxyInstance(
            Reflection.class.getClassLoader(), new Class<?>[] {IntSupplier.class}, (self, method, values) -> 3);
        for (int n = 0; ; n = (n + 1) & 0xffff) {
            sink = round(constructor, sum, proxy, n);
        }
    }
}
