<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <parent>
    <groupId>org.laneway</groupId>
    <artifactId>laneway-parent</artifactId>
    <version>0.1.0</version>
  </parent>
  <artifactId>laneway-jucx</artifactId>
  <name>Laneway's Java binding</name>

  <properties>
    <!-- The build tree whose objects go into the jar. It is configured if it has not been. -->
    <laneway.build>${project.build.directory}/native</laneway.build>
  </properties>

  <build>
    <plugins>
      <plugin>
        <groupId>org.codehaus.mojo</groupId>
        <artifactId>exec-maven-plugin</artifactId>
        <version>3.5.1</version>
        <executions>
          <execution>
            <id>native</id>
            <phase>process-classes</phase>
            <goals>
              <goal>exec</goal>
            </goals>
            <configuration>
              <executable>${project.basedir}/src/main/native/build</executable>
              <arguments>
                <argument>${laneway.build}</argument>
                <argument>${java.home}</argument>
                <argument>${project.build.outputDirectory}/org/laneway/jni</argument>
              </arguments>
            </configuration>
          </execution>
        </executions>
      </plugin>
      <plugin>
        <artifactId>maven-dependency-plugin</artifactId>
        <version>3.8.1</version>
        <executions>
          <execution>
            <!-- ApiTest compares signatures with this jar. None of its code runs. -->
            <id>reference</id>
            <phase>generate-test-resources</phase>
            <goals>
              <goal>copy</goal>
            </goals>
            <configuration>
              <artifactItems>
                <artifactItem>
                  <groupId>org.openucx</groupId>
                  <artifactId>jucx</artifactId>
                  <version>1.19.1-rc2</version>
                  <destFileName>jucx.jar</destFileName>
                </artifactItem>
              </artifactItems>
              <outputDirectory>${project.build.directory}/reference</outputDirectory>
            </configuration>
          </execution>
        </executions>
      </plugin>
    </plugins>
  </build>
</project>
