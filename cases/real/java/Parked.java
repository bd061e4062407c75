import java.util.concurrent.CountDownLatch;
import java.util.concurrent.locks.LockSupport;

/** Threads that wait in different ways, beneath interpreted, compiled and inlined frames. */
public class Parked {
    static final Object LOCK = new Object(), HELD = new Object();
    static volatile long sink;

    interface Step { void take() throws Exception; }

    static void inner(Step step) throws Exception {
        sink++;
        step.take();
        sink++;
    }

    static void größe𝒳(Step step) throws Exception {
        inner(step);

        // A jump in the line numbers that takes the table's long form.









        sink--;
    }

    static void outer(Step step, int depth) throws Exception {
        if (depth > 0) {
            outer(step, depth - 1);
        } else {
            größe𝒳(step);
        }
    }

    static void start(String name, Step step) {
        new Thread(() -> {
            try {
                outer(step, 3);
            } catch (Exception unexpected) {
                throw new IllegalStateException(unexpected);
            }
        }, name).start();
    }

    static void startEach(String prefix) {
        start(prefix + "sleep", () -> Thread.sleep(Long.MAX_VALUE));
        start(prefix + "park", () -> { while (true) LockSupport.park(); });
        start(prefix + "latch", () -> new CountDownLatch(1).await());
        start(prefix + "wait", () -> { synchronized (LOCK) { LOCK.wait(); } });
        start(prefix + "blocked", () -> { synchronized (HELD) { sink++; } });
    }

    public static void main(String[] arguments) throws Exception {
        synchronized (HELD) {
            startEach("cold-");
            // With three targets the call stays a call, so a fourth invalidates nothing.
            Step[] steps = {() -> sink++, () -> sink--, () -> sink = 0};
            for (int n = 0; n < 200_000; n++) {
                outer(steps[n % 3], 3);
            }
            startEach("warm-");
            Thread.sleep(500);
            System.out.println("ready");
            System.in.read();
            System.exit(0);
        }
    }
}
