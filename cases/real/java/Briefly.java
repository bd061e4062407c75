/** Runs the workloads that its arguments name for two seconds, then ends the JVM. */
public class Briefly {
    public static void main(String[] names) throws Exception {
        for (String name : names) {
            java.lang.reflect.Method main = Class.forName(name).getMethod("main", String[].class);
            Thread thread = new Thread(() -> {
                try {
                    main.invoke(null, (Object) new String[0]);
                } catch (ReflectiveOperationException failure) {
                    throw new IllegalStateException(failure);
                }
            });
            thread.setDaemon(true);
            thread.start();
        }
        Thread.sleep(2000);
    }
}
