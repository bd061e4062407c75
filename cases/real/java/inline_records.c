/* A JVMTI agent. As the JVM ends, it writes the inline records of all compiled code to the
 * file that its option names, and then calls `strfry`, at which a tracer can take over.
 *
 * A line is a pc in hex, then for each frame, newest first, a tab and
 * `CLASS NAME SIGNATURE BCI LINE`. The line is -1 where there is none. */
#define _GNU_SOURCE
#include <jvmti.h>
#include <jvmticmlr.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

static char *path;
/* Only the thread that replays the events has it. */
static __thread FILE *out;

static jint line_of(jvmtiEnv *jvmti, jmethodID method, jint bci) {
    jint count, line = -1;
    jlocation nearest = -1;
    jvmtiLineNumberEntry *table;
    if ((*jvmti)->GetLineNumberTable(jvmti, method, &count, &table) != JVMTI_ERROR_NONE) return -1;
    bci = bci < 0 ? 0 : bci;
    for (jint i = 0; i < count && nearest != bci; i++) {
        if (table[i].start_location <= bci && table[i].start_location >= nearest) {
            nearest = table[i].start_location;
            line = table[i].line_number;
        }
    }
    (*jvmti)->Deallocate(jvmti, (unsigned char *)table);
    return line;
}

static void write_frame(jvmtiEnv *jvmti, jmethodID method, jint bci) {
    char *holder = "?", *name = "?", *signature = "?";
    jclass class;
    (*jvmti)->GetMethodName(jvmti, method, &name, &signature, NULL);
    if ((*jvmti)->GetMethodDeclaringClass(jvmti, method, &class) == JVMTI_ERROR_NONE)
        (*jvmti)->GetClassSignature(jvmti, class, &holder, NULL);
    fprintf(out, "\t%s %s %s %d %d", holder, name, signature, bci, line_of(jvmti, method, bci));
}

static void JNICALL loaded(jvmtiEnv *jvmti, jmethodID method, jint size, const void *code, jint length,
                           const jvmtiAddrLocationMap *map, const void *info) {
    for (const jvmtiCompiledMethodLoadRecordHeader *header = info; out && header; header = header->next) {
        const jvmtiCompiledMethodLoadInlineRecord *record = (const void *)header;
        for (jint i = 0; header->kind == JVMTI_CMLR_INLINE_INFO && i < record->numpcs; i++) {
            const PCStackInfo *at = &record->pcinfo[i];
            fprintf(out, "%jx", (uintmax_t)(uintptr_t)at->pc);
            for (jint frame = 0; frame < at->numstackframes; frame++)
                write_frame(jvmti, at->methods[frame], at->bcis[frame]);
            fputc('\n', out);
        }
    }
}

static void JNICALL dying(jvmtiEnv *jvmti, JNIEnv *jni) {
    char word[] = "done";
    out = fopen(path, "w");
    (*jvmti)->GenerateEvents(jvmti, JVMTI_EVENT_COMPILED_METHOD_LOAD);
    fclose(out);
    out = NULL;
    strfry(word);
}

JNIEXPORT jint JNICALL Agent_OnLoad(JavaVM *vm, char *options, void *reserved) {
    jvmtiEnv *jvmti;
    jvmtiCapabilities wanted = {.can_generate_compiled_method_load_events = 1, .can_get_line_numbers = 1};
    jvmtiEventCallbacks callbacks = {.CompiledMethodLoad = loaded, .VMDeath = dying};
    path = strdup(options);
    return (*vm)->GetEnv(vm, (void **)&jvmti, JVMTI_VERSION_1_2) || (*jvmti)->AddCapabilities(jvmti, &wanted) ||
           (*jvmti)->SetEventCallbacks(jvmti, &callbacks, sizeof callbacks) ||
           (*jvmti)->SetEventNotificationMode(jvmti, JVMTI_ENABLE, JVMTI_EVENT_COMPILED_METHOD_LOAD, NULL) ||
           (*jvmti)->SetEventNotificationMode(jvmti, JVMTI_ENABLE, JVMTI_EVENT_VM_DEATH, NULL);
}
