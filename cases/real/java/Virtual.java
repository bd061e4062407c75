import java.util.concurrent.ThreadFactory;

/** Virtual threads that yield from deep in a recursion. It needs JDK 21. */
public class Virtual {
    static volatile long sink;

    static int descend(int depth, int n) {
        if (depth == 0) {
            Thread.yield();
            return n;
        }
        sink = depth;
        return descend(depth - 1, n) + 1;
    }

    static void run() {
        for (int n = 0; ; n = (n + 1) & 0xffff) {
            sink = descend(n % 24, n);
        }
    }

    public static void main(String[] arguments) throws Exception {
        System.setProperty("jdk.virtualThreadScheduler.parallelism", "1");
        // By reflection, so that every workload compiles with every JDK.
        Object builder = Thread.class.getMethod("ofVirtual").invoke(null);
        ThreadFactory factory = (ThreadFactory) Class.forName("java.lang.Thread$Builder").getMethod("factory").invoke(builder);
        for (int i = 0; i < 3; i++) {
            factory.newThread(Virtual::run).start();
        }
        Thread.sleep(Long.MAX_VALUE);
    }
}
