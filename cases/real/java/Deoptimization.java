/**
 * Both kinds of deoptimisation. Another thread loads a class that invalidates a frame which
 * is waiting in a call, and then a branch that was never taken leads to an uncommon trap.
 */
public class Deoptimization {
    static class Only { int value(int n) { return n + 1; } }

    static class Other extends Only {
        static Only make() { return new Other(); }
        @Override int value(int n) { return n + 2; }
    }

    static volatile boolean wanted, loaded;
    static volatile long sink;

    static void invalidate() {
        Stepping.await(Stepping.SLOW);
        wanted = true;
        while (!loaded) {
            Stepping.work();
        }
    }

    static int inner(Only only, Runnable step, int n) {
        step.run();
        return only.value(n);
    }

    static int assuming(Only only, Runnable step, int n) { return inner(only, step, n) + 1; }

    static int rare(int n) {
        int first = n + 1, second = n * 3;
        return n < 0 ? first - second : first;
    }

    static int between(int n) { return rare(n) + 1; }
    static int trapping(int n) { return between(n) + 1; }

    /** Calls through an array, so that neither is inlined into the loop. */
    interface Task { int run(Runnable step, int n); }

    public static void main(String[] arguments) throws InterruptedException {
        Thread loader = new Thread(() -> {
            while (!wanted) {
                java.util.concurrent.locks.LockSupport.parkNanos(1_000_000);
            }
            sink = Other.make().value(1);
            loaded = true;
        });
        loader.setDaemon(true);
        loader.start();
        Stepping.warmUp();

        Only only = new Only();
        Runnable[] steps = {() -> sink++, () -> sink--, () -> sink = 0, Deoptimization::invalidate};
        Task[] tasks = {(step, n) -> assuming(only, step, n), (step, n) -> trapping(n), (step, n) -> n};
        for (long start = System.nanoTime(); System.nanoTime() - start < 1_500_000_000L; ) {
            for (int n = 0; n < 30_000; n++) {
                sink = tasks[n % 3].run(steps[n / 3 % 3], n);
            }
            Thread.sleep(30);
        }
        sink = tasks[0].run(steps[3], 1);
        sink = tasks[1].run(steps[0], -1);
        for (int n = 0; ; n++) {
            sink = tasks[(n & 0xff) % 3].run(steps[0], n & 0xff);
        }
    }
}
