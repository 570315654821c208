package org.openucx.jucx;

import java.nio.ByteBuffer;
import org.laneway.jni.Native;

/** Converts between direct buffers and raw addresses. */
public class UcxUtils {
    private UcxUtils() {}

    /**
     * A big-endian buffer over host memory. It does not own the memory, and must not be used after
     * that is freed.
     */
    public static ByteBuffer getByteBufferView(long address, long length) {
        if (length < 0 || length > Integer.MAX_VALUE) {
            throw new UcxException("A ByteBuffer cannot have " + length
                + " bytes; view the memory in parts of less than 2 GiB");
        }
        if (address == 0) {
            if (length != 0) {
                throw new UcxException("Address 0 cannot hold " + length + " bytes");
            }
            return ByteBuffer.allocateDirect(0);
        }
        Native.load();
        return Native.bufferView(address, (int) length);
    }

    /** The address of the byte at a direct buffer's position. */
    public static long getAddress(ByteBuffer buffer) {
        if (!buffer.isDirect()) {
            throw new UcxException(
                "A heap buffer has no fixed address; use ByteBuffer.allocateDirect");
        }
        Native.load();
        return Native.bufferAddress(buffer) + buffer.position();
    }
}
