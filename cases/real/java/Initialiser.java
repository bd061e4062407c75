/** Compiled code that runs while its class is still being initialised, and checks each access. */
public class Initialiser {
    static volatile long sink;

    static void store(int n) {
        sink = n;
        sink += new Initialiser().hashCode();
    }

    static {
        for (int n = 0; sink != -1; n = (n + 1) & 0xffff) {
            store(n);
        }
    }

    public static void main(String[] arguments) {}
}
