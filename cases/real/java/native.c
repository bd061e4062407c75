/* The native methods of Native.java. */
#include <jni.h>

JNIEXPORT jlong JNICALL Java_Native_sum(JNIEnv *env, jclass self, jint a, jlong b, jdouble c, jint d, jint e,
                                        jint f, jint g, jint h, jobject unused) {
    return a + b + (jlong)c + d + e + f + g + h;
}

JNIEXPORT jint JNICALL Java_Native_bounce(JNIEnv *env, jobject self, jint depth, jint n) {
    static jmethodID back;
    if (!back) back = (*env)->GetMethodID(env, (*env)->GetObjectClass(env, self), "back", "(II)I");
    jint result = (*env)->CallIntMethod(env, self, back, depth, n);
    return (*env)->ExceptionCheck(env) ? 0 : result + 1;
}
