# Installed as source: contrib/suites/examples builds them from there.
examplesdir = $(docdir)/examples
dist_examples_DATA = \
    examples/CMakeLists.txt \
    examples/README.md \
    examples/am.h \
    examples/am_client.c \
    examples/am_server.c \
    examples/common.h \
    examples/cuda_tags.c \
    examples/dask_shuffle.py \
    examples/nixl_transfer.py \
    examples/pair.h \
    examples/rma.c \
    examples/tags.c
