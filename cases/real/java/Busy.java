import java.util.ArrayList;
import java.util.List;
import java.util.stream.IntStream;

/**
 * Works, throws, allocates and starts threads until its input ends, checking each result. It
 * then prints how many rounds it has done.
 */
public class Busy {
    static volatile boolean done;

    static long checksum(int n) {
        List<String> words = new ArrayList<>();
        IntStream.range(0, n).forEach(i -> words.add(Integer.toString(i * 7919)));
        words.sort(null);
        long sum = 0;
        for (String word : words) {
            try {
                sum = sum * 31 + 1000 / (word.length() - 3);
            } catch (ArithmeticException zero) {
                sum++;
            }
        }
        return sum;
    }

    public static void main(String[] arguments) throws Exception {
        new Thread(() -> {
            try {
                System.in.read();
            } catch (java.io.IOException unexpected) {
                System.exit(2);
            }
            done = true;
        }).start();
        long expected = checksum(500), rounds = 0;
        System.out.println("ready");
        for (long[] found = {0}; !done; rounds++) {
            Thread worker = new Thread(() -> found[0] = checksum(500));
            worker.start();
            long own = checksum(500);
            worker.join();
            if (own != expected || found[0] != expected) {
                System.exit(1);
            }
        }
        System.out.println(rounds + " right");
    }
}
