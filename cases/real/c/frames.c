/* Frames that mislead an analysis of the code: an alloca in one arm of a switch,
 * and a realigned frame of variable size. With LATE, so much runs before the
 * longjmp that a trace from `escape` has not seen the setjmp. */
#include <alloca.h>
#include <setjmp.h>

static jmp_buf landing;
static volatile long sink;

__attribute__((noipa)) static void use(volatile char *bytes) {
    sink += *bytes = 1;
}

__attribute__((noipa)) static void interpret(const char *program) {
    for (;;) {
        switch (*program++) {
        case 'a': use(alloca(200 + sink)); break;
        case 'b': sink += 3; break;
        case 'c': sink *= 5; break;
        case 'd': sink -= 7; break;
        case 'e': sink ^= 9; break;
        case 'f': sink >>= 1; break;
        default: return;
        }
    }
}

__attribute__((noipa)) static void realigned(int size) {
    _Alignas(64) char aligned[64];
    char variable[size];
    use(aligned);
    use(variable);
}

__attribute__((noipa)) void escape(void) {
    longjmp(landing, 1);
}

__attribute__((noipa)) static void between(void) {
    escape();
    sink++;
}

__attribute__((noipa)) static void catcher(void) {
    if (!setjmp(landing)) {
#ifdef LATE
        for (int i = 0; i < 20000; i++)
            sink++;
#endif
        between();
    }
    use(alloca(16 + (sink & 15)));
}

int main(void) {
    interpret("abacdef");
    realigned(40);
    use(alloca(16 + (sink & 15)));
    catcher();
    return 0;
}
