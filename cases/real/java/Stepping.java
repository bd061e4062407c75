/** Lets a workload hold back something that happens only once until it is being stepped. */
final class Stepping {
    /** Nanoseconds that a few hundred instructions take only under a tracer. */
    static final long SLOW = 1_000_000;

    static volatile int sink;

    /** The compiler must see the loop end, or its end would be a deoptimisation. */
    static void warmUp() {
        for (int i = 0; i < 20_000; i++) {
            await(-1);
        }
    }

    static void work() {
        for (int i = 0; i < 100; i++) {
            sink = i;
        }
    }

    /** Returns once `work` has taken longer than `limit` five times in a row. */
    static void await(long limit) {
        for (int slow = 0; slow < 5; ) {
            long start = System.nanoTime();
            work();
            slow = (slow + 1) * (int) ((limit - (System.nanoTime() - start)) >>> 63);
        }
    }
}
