package org.openucx.jucx;

/** Parameters for making an object. They are read when it is made, and may then be reused. */
public abstract class UcxParams {
    /** Which optional fields are set, as UCP's field mask has them. */
    protected long fieldMask;

    public UcxParams() {}

    /** Forgets everything that was set. */
    public UcxParams clear() {
        fieldMask = 0;
        return this;
    }

    /** Throws unless the two arrays of a scatter-gather list are equally long. */
    public static void checkArraySizes(long[] addresses, long[] sizes) {
        if (addresses.length != sizes.length) {
            throw new UcxException("There are " + addresses.length + " addresses but "
                + sizes.length + " sizes; give one size for each address");
        }
    }
}
