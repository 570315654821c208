package org.openucx.jucx;

import org.laneway.jni.Native;

/** Loads the native library that the jar carries. Classes that need it do so themselves. */
public class NativeLibs {
    /** There is nothing to construct; the class has only static members. */
    public NativeLibs() {}

    /** Loads the library now, or throws an {@link UnsatisfiedLinkError} that says why not. */
    public static void load() {
        Native.load();
    }
}
