/**
 * On-stack replacement. The innermost activation gets the loop compiled. The others are
 * still interpreted when they reach it, and move to that code one by one.
 */
public class Replacement {
    static volatile long sink;

    static int next(int value) { return value * 31 + 7; }

    static int nest(int depth) {
        int value = depth == 0 ? 0 : nest(depth - 1);
        int rounds = depth < 4 ? 50_000_000 : 1100;
        for (int i = 0; i < rounds; i++) {
            value += i;
        }
        if (depth == 3) {
            Stepping.await();
        }
        return next(value);
    }

    public static void main(String[] arguments) {
        sink = nest(200);
    }
}
