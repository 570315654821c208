package org.openucx.jucx.ucp;

import java.nio.ByteBuffer;
import org.laneway.jni.Native;
import org.openucx.jucx.UcxException;
import org.openucx.jucx.ucs.UcsConstants.MEMORY_TYPE;

/** Turns bad arguments and failed calls into exceptions. */
final class Checks {
    /** More than any worker address or packed key has. */
    private static final int MAX_PACKED = 4096;

    private Checks() {}

    /** Returns a result unless it is an error. {@code action} completes "Cannot ...". */
    static long succeeded(long result, String action) {
        if (result < 0) {
            throw failure((int) result, action);
        }
        return result;
    }

    static UcxException failure(int status, String action) {
        return new UcxException("Cannot " + action + ": " + Native.statusText(status), status);
    }

    static UcxException closed(String what) {
        return new UcxException("The " + what + " is closed; make a new one");
    }

    static long size(long size) {
        if (size < 0) {
            throw new UcxException("A size cannot be negative, as " + size + " is");
        }
        return size;
    }

    static void range(long address, long size) {
        if (size(size) != 0 && address == 0) {
            throw new UcxException("Address 0 cannot hold " + size + " bytes");
        }
    }

    static int memoryType(int type) {
        if (type < 0 || type > MEMORY_TYPE.UCS_MEMORY_TYPE_UNKNOWN) {
            throw new UcxException(type + " is no memory type; see UcsConstants.MEMORY_TYPE");
        }
        return type;
    }

    static int messageId(int id) {
        if (id < 0 || id > 0xffff) {
            throw new UcxException("Active message id " + id + " is not between 0 and 65535");
        }
        return id;
    }

    /**
     * Copies an address or a key. The library takes these without a length, so zeros follow the
     * copy, and one that was cut short fails its own check instead of being read past its end.
     */
    static ByteBuffer padded(ByteBuffer packed) {
        int length = packed.remaining();
        if (length == 0) {
            throw new UcxException("The buffer with the address or key has no bytes remaining;"
                + " flip or rewind it after filling it");
        }
        ByteBuffer source = packed.slice();
        source.limit(Math.min(length, MAX_PACKED));
        ByteBuffer copy = ByteBuffer.allocateDirect(MAX_PACKED);
        copy.put(source).clear();
        return copy;
    }

    static ByteBuffer direct(byte[] bytes) {
        ByteBuffer copy = ByteBuffer.allocateDirect(bytes.length);
        copy.put(bytes).clear();
        return copy;
    }
}
