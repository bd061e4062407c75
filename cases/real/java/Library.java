import java.math.BigInteger;
import java.nio.charset.StandardCharsets;
import java.security.MessageDigest;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import java.util.concurrent.ConcurrentHashMap;
import java.util.regex.Pattern;
import java.util.stream.Collectors;
import java.util.zip.CRC32;

/** The class library: collections, streams, formatting, regular expressions and intrinsics. */
public class Library {
    static final Pattern WORDS = Pattern.compile("[,;]\\s*");
    static final Map<String, Integer> SEEN = new ConcurrentHashMap<>();
    static volatile long sink;

    static long round(int n, MessageDigest digest) {
        String text = String.format("%d, %s; %x, end", n, Integer.toBinaryString(n & 63), n);
        List<String> words = new ArrayList<>();
        for (String word : WORDS.split(text)) {
            words.add(word.toUpperCase());
        }
        words.sort(null);
        Map<Integer, Long> lengths =
            words.stream().collect(Collectors.groupingBy(String::length, TreeMap::new, Collectors.counting()));
        SEEN.merge(words.get(0), 1, Integer::sum);
        byte[] bytes = text.getBytes(StandardCharsets.UTF_8);
        CRC32 crc = new CRC32();
        crc.update(bytes);
        BigInteger big = new BigInteger(1, digest.digest(bytes));
        return lengths.size() + crc.getValue() + big.multiply(big).bitCount()
            + (long) (Math.sin(n) + Math.pow(n, 0.3)) + System.nanoTime();
    }

    public static void main(String[] arguments) throws Exception {
        MessageDigest digest = MessageDigest.getInstance("SHA-256");
        for (int n = 0; ; n = (n + 1) & 0xfff) {
            sink = round(n, digest);
        }
    }
}
