/** Exceptions that pass through several frames, thrown by Java code and by the VM. */
public class Exceptions {
    static final class Quiet extends RuntimeException {
        Quiet() { super(null, null, false, false); }
    }

    static volatile long sink;
    static final int[] SMALL = new int[2];

    static int descend(int depth, int n, String text) {
        if (depth == 0) {
            switch (n % 5) {
                case 0: throw new Quiet();
                case 1: return text.length();
                case 2: return SMALL[n & 3];
                case 3: return 100 / (n & 1);
                default: return n;
            }
        }
        try {
            return descend(depth - 1, n, text) + 1;
        } finally {
            sink = depth;
        }
    }

    static synchronized int locked(int n) {
        return descend(n & 3, n, (n & 8) == 0 ? null : "text");
    }

    static int round(int n) {
        try {
            return locked(n);
        } catch (Quiet | NullPointerException | ArithmeticException | IndexOutOfBoundsException caught) {
            return -1;
        }
    }

    public static void main(String[] arguments) {
        for (int n = 0; ; n = (n + 1) & 0xffff) {
            sink = round(n);
        }
    }
}
