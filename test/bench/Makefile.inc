# contrib/compare compiles these itself, against UCX's headers and each MPI's.
EXTRA_DIST += \
    test/bench/bench.h test/bench/cost.c test/bench/launch.c test/bench/limits.c \
    test/bench/main.c test/bench/measure.c test/bench/measure.h test/bench/messages.c \
    test/bench/mpi.c test/bench/rank.c test/bench/rma.c test/bench/scale.c \
    test/bench/compare/__init__.py test/bench/compare/__main__.py test/bench/compare/launch.py \
    test/bench/compare/plot.py test/bench/compare/report.py test/bench/compare/rows.py
