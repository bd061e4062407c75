/** Lets a workload hold back something that happens only once until it is being stepped. */
final class Stepping {
    static volatile int sink;

    static void work() {
        for (int i = 0; i < 100; i++) {
            sink = i;
        }
    }

    /** Returns once a few hundred instructions have taken a millisecond, five times in a row. */
    static void await() {
        for (int slow = 0; slow < 5; ) {
            long start = System.nanoTime();
            work();
            // Without a branch, which the compiler would take for one that is never taken.
            slow = (slow + 1) * (int) ((1_000_000 - (System.nanoTime() - start)) >>> 63);
        }
    }
}
