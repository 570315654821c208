package org.openucx.jucx;

import org.openucx.jucx.ucs.UcsConstants.STATUS;

/** A failure that the library reported, or a use of the binding that it refuses. */
public class UcxException extends RuntimeException {
    private static final long serialVersionUID = 1L;

    private final int status;

    public UcxException() {
        this(null);
    }

    public UcxException(String message) {
        this(message, STATUS.UCS_ERR_INVALID_PARAM);
    }

    public UcxException(String message, int status) {
        super(message);
        this.status = status;
    }

    /** One of the errors in {@link STATUS}. */
    public int getStatus() {
        return status;
    }
}
