/* The version of the UCP interface that these headers describe, which is not Laneway's own. */
#ifndef UCP_API_UCP_VERSION_H
#define UCP_API_UCP_VERSION_H

#define UCP_API_MAJOR 1
#define UCP_API_MINOR 22

/* Packs a version into one number that compares in release order, in #if too. */
#define UCP_VERSION_MAJOR_SHIFT 24
#define UCP_VERSION_MINOR_SHIFT 16
#define UCP_VERSION(major, minor) \
    ((major) << UCP_VERSION_MAJOR_SHIFT | (minor) << UCP_VERSION_MINOR_SHIFT)

#define UCP_API_VERSION UCP_VERSION(UCP_API_MAJOR, UCP_API_MINOR)

#endif
