/** Allocation, barriers and a contended lock, while another thread keeps starting collections. */
public class Safepoints {
    static final class Node {
        Node next;
        final int[] payload;

        Node(Node next, int size) {
            this.next = next;
            payload = new int[size];
        }
    }

    static final Node[] LISTS = new Node[64];
    static volatile long sink;

    static synchronized void count() { sink++; }

    static long round(int n) {
        Node list = null;
        for (int i = 0; i < 4; i++) {
            list = new Node(list, (n + i) & 31);
        }
        LISTS[n & 63] = list;
        count();
        // A counted loop may have no poll, so this one's step is no constant.
        long sum = 0;
        for (long i = 0; i < 400; i += 1 + (sum & 1)) {
            sum += i * n;
        }
        for (Node node = LISTS[(n + 7) & 63]; node != null; node = node.next) {
            sum += node.payload.length;
        }
        return sum;
    }

    public static void main(String[] arguments) {
        Thread collector = new Thread(() -> {
            while (true) {
                java.util.concurrent.locks.LockSupport.parkNanos(1_500_000_000L);
                synchronized (Safepoints.class) {
                    System.gc();
                }
            }
        });
        collector.setDaemon(true);
        collector.start();
        for (int n = 0; ; n = (n + 1) & 0xffff) {
            sink = round(n);
        }
    }
}
