// A throw through two frames with destructors, and a rethrow.
static volatile int destroyed;

struct Guard {
    ~Guard() { destroyed = destroyed + 1; }
};

__attribute__((noinline)) static void fail(int depth) {
    Guard guard;
    if (depth == 0)
        throw depth;
    fail(depth - 1);
}

int main() {
    try {
        try {
            fail(1);
        } catch (int) {
            throw;
        }
    } catch (...) {
        return destroyed != 2;
    }
    return 1;
}
