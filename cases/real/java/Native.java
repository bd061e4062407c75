/** JNI in both directions, with an exception that crosses C code. The argument is the library. */
public class Native {
    static volatile long sink;
    static final RuntimeException REFUSAL = new IllegalStateException();

    static native long sum(int a, long b, double c, int d, int e, int f, int g, int h, Object unused);
    synchronized native int bounce(int depth, int n);

    /** C calls this. */
    int back(int depth, int n) {
        if (depth > 0) {
            return bounce(depth - 1, n) + 1;
        } else if (n % 4 == 3) {
            throw REFUSAL;
        }
        return n;
    }

    long round(int n) {
        try {
            return sum(n, 2, 3.0, 4, 5, 6, 7, 8, this) + bounce(n % 3, n);
        } catch (IllegalStateException refused) {
            return 0;
        }
    }

    public static void main(String[] arguments) {
        System.load(arguments[0]);
        Native self = new Native();
        for (int n = 0; ; n = (n + 1) & 0xffff) {
            sink = self.round(n);
        }
    }
}
