// The steps of check.py, with parallel streams, the compiler and the garbage collector at work.
import java.io.File;
import java.util.stream.LongStream;

public class Streams {
    static long work(long state) {
        return LongStream.range(state, state + 50000).parallel()
            .mapToObj(Long::toString).mapToLong(String::hashCode).sum();
    }

    public static void main(String[] arguments) throws Exception {
        long state = 1;
        for (int step = 0; step < 12; step++) {
            long result = work(state);
            if (step == 3) new File("ready").createNewFile();
            while (step == 3 && !new File("go").exists()) if (work(state) != result) System.exit(1);
            if (step == 8) new File("overran").createNewFile();
            while (step == 8 && !new File("end").exists()) Thread.sleep(3);
            System.gc();
            System.out.println(step + " " + (state = result));
        }
    }
}
