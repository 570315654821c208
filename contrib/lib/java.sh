# shellcheck shell=bash
# Builds the jars, and installs and starts Spark, for the java suite and the Java benchmark.
# Source it after build.sh.

JAVA_ROOT=$ROOT/bindings/java

# need_jars: builds Laneway and the jars, which also fetches all that Maven needs to run offline.
# Sets MAVEN to the command, and BINDING_JAR, SHUFFLE_JAR and JOBS_JAR.
# shellcheck disable=SC2034 # the results
need_jars() {
    local options="-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Djansi.noreset=true"
    command -v javac >/dev/null || need_packages default-jdk-headless || return
    command -v mvn >/dev/null || need_packages maven || return
    need_build default || return
    MAVEN=(env MAVEN_OPTS="$options ${MAVEN_OPTS:-}"
        mvn --batch-mode --file "$JAVA_ROOT/pom.xml" -Dlaneway.build="$BUILD")
    say "Building the jars"
    with_lock "$BUILD.lock" quietly "$BUILDS/maven.log" "${MAVEN[@]}" -DskipTests verify || return
    BINDING_JAR=$JAVA_ROOT/jucx/target/laneway-jucx.jar
    SHUFFLE_JAR=$JAVA_ROOT/spark/target/laneway-spark.jar
    JOBS_JAR=$JAVA_ROOT/spark/target/laneway-spark-tests.jar
}

# need_spark 3|4: installs that Spark. Sets SPARK to a command's first words, which put its
# programs on the path and keep them on loopback. The executors' logs go under $LOGS.
# shellcheck disable=SC2034 # the result
need_spark() {
    local version scala prefix home=$LOGS/spark$1
    case $1 in
    3) version=3.5.10 scala=2.12 ;;
    4) version=4.3.0 scala=2.13 ;;
    *) die "no Spark version '$1'; take 3 or 4" ;;
    esac
    need_python "spark-$version" "pyspark==$version" || return
    prefix=$CACHE/spark-$version
    # Executors write under SPARK_HOME, so give them one among the logs.
    rm -rf "$home" && mkdir -p "$home"
    ln -s "$prefix"/lib/python*/site-packages/pyspark/{bin,jars,python} "$home"
    SPARK=(env PATH="$prefix/bin:$PATH" SPARK_HOME="$home" SPARK_SCALA_VERSION="$scala"
        SPARK_LOCAL_IP=127.0.0.1 SPARK_LOCAL_HOSTNAME=localhost)
}

# on_two_hosts SECONDS ARGUMENT...: runs `standalone`, which describes the arguments, isolated.
on_two_hosts() {
    isolated "$1" "${SPARK[@]}" "$ROOT/test/clients/two-hosts" \
        "$JAVA_ROOT/spark/src/test/standalone" "${@:2}"
}
