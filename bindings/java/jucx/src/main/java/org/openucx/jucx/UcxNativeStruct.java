package org.openucx.jucx;

/** An object of the native library. Each has one Java object, so equality is identity. */
public abstract class UcxNativeStruct {
    private long handle;

    public UcxNativeStruct() {}

    /** The native handle, or null once the object is closed, answered or complete. */
    public Long getNativeId() {
        long value = handle;
        return value == 0 ? null : value;
    }

    /** Changes only what {@link #getNativeId} reports. */
    protected void setNativeId(Long nativeId) {
        handle = nativeId == null ? 0 : nativeId;
    }
}
