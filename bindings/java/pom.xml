<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>org.laneway</groupId>
  <artifactId>laneway-parent</artifactId>
  <version>0.1.0</version>
  <packaging>pom</packaging>
  <name>Laneway for Java</name>

  <modules>
    <module>jucx</module>
    <module>spark</module>
  </modules>

  <properties>
    <!-- The jars run wherever Spark 3.5 does. -->
    <maven.compiler.release>8</maven.compiler.release>
    <maven.compiler.testRelease>17</maven.compiler.testRelease>
    <project.build.sourceEncoding>UTF-8</project.build.sourceEncoding>
    <!-- A library for the tests' JVMs to load first, such as another UCX. -->
    <laneway.test.preload/>
  </properties>

  <dependencies>
    <dependency>
      <groupId>org.junit.jupiter</groupId>
      <artifactId>junit-jupiter</artifactId>
      <version>5.14.4</version>
      <scope>test</scope>
    </dependency>
    <!-- Surefire would fetch this while testing, when there may be no network. -->
    <dependency>
      <groupId>org.junit.platform</groupId>
      <artifactId>junit-platform-launcher</artifactId>
      <version>1.14.4</version>
      <scope>test</scope>
    </dependency>
  </dependencies>

  <build>
    <finalName>${project.artifactId}</finalName>
    <pluginManagement>
      <plugins>
        <plugin>
          <artifactId>maven-resources-plugin</artifactId>
          <version>3.3.1</version>
        </plugin>
        <plugin>
          <artifactId>maven-compiler-plugin</artifactId>
          <version>3.14.0</version>
          <configuration>
            <proc>none</proc>
            <showWarnings>true</showWarnings>
            <compilerArgs>
              <!-- Spark's jars name files that they do not ship. Java 21 warns of release 8. -->
              <arg>-Xlint:all,-path,-options</arg>
              <arg>-Werror</arg>
            </compilerArgs>
          </configuration>
        </plugin>
        <plugin>
          <artifactId>maven-surefire-plugin</artifactId>
          <version>3.5.4</version>
          <dependencies>
            <dependency>
              <groupId>org.apache.maven.surefire</groupId>
              <artifactId>surefire-junit-platform</artifactId>
              <version>3.5.4</version>
            </dependency>
          </dependencies>
          <configuration>
            <!-- The small young generation keeps the collector busy. -->
            <argLine>-Xcheck:jni -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Xmx512m -Xmn4m</argLine>
            <forkedProcessTimeoutInSeconds>600</forkedProcessTimeoutInSeconds>
            <environmentVariables>
              <UCX_NET_DEVICES>lo</UCX_NET_DEVICES>
              <LD_PRELOAD>${laneway.test.preload}</LD_PRELOAD>
            </environmentVariables>
          </configuration>
        </plugin>
        <plugin>
          <artifactId>maven-jar-plugin</artifactId>
          <version>3.4.2</version>
        </plugin>
      </plugins>
    </pluginManagement>
  </build>
</project>
