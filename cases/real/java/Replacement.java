import java.util.Arrays;

/**
 * On-stack replacement. The innermost activations get the loop compiled. The others are
 * still interpreted when they reach it, and move to that code one by one.
 */
public class Replacement {
    static final int DEPTH = 20, WARM = 10;
    // Tables, since a branch that has never been taken would invalidate the code.
    static final int[] ROUNDS = new int[DEPTH];
    static final long[] LIMITS = new long[DEPTH];
    static volatile long sink;

    static void nest(int depth) {
        if (depth > 0) {
            nest(depth - 1);
        }
        for (int i = ROUNDS[depth]; i > 0; i--) {
            sink = i;
        }
        Stepping.await(LIMITS[depth]);
    }

    public static void main(String[] arguments) {
        Stepping.warmUp();
        Arrays.fill(ROUNDS, 1100);
        Arrays.fill(ROUNDS, 0, WARM, 5_000_000);
        Arrays.fill(LIMITS, -1);
        LIMITS[WARM] = Stepping.SLOW;
        nest(DEPTH - 1);
    }
}
