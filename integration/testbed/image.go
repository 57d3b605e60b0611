package testbed

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/moby/moby/client"
	"github.com/testcontainers/testcontainers-go"
)

const imageRepo = "dlock-testbed"

// extraPackages are those that only some Debian releases have.
var extraPackages = map[string]string{"trixie": "valkey-server"}

// imageTag changes whenever an input of the image does.
func imageTag(suite string) (string, error) {
	hash, err := hashSources(append([]string{"Dockerfile"}, etcdSources...)...)
	return imageRepo + ":" + suite + "-" + hash, err
}

func buildImage(ctx context.Context, docker *testcontainers.DockerProvider, suite string, log io.Writer) error {
	tag, err := imageTag(suite)
	if err != nil {
		return err
	}
	fmt.Fprintln(log, "testbed: servers run in containers, from the image", tag)
	if hasImage(ctx, docker, tag) {
		return nil
	}
	dir, err := os.MkdirTemp("", "dlock-testbed-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	if err := copyInto(dir, source("Dockerfile")); err != nil {
		return err
	}
	var base string
	build := func(target, name string) error {
		var output bytes.Buffer
		_, err := docker.BuildImage(ctx, &testcontainers.ContainerRequest{FromDockerfile: testcontainers.FromDockerfile{
			Context: dir, Repo: imageRepo, Tag: name, KeepImage: true, BuildLogWriter: &output,
			BuildArgs:            map[string]*string{"BASE": &base, "EXTRA": new(extraPackages[suite])},
			BuildOptionsModifier: func(o *client.ImageBuildOptions) { o.Target = target },
		}})
		if err != nil {
			return fmt.Errorf("%w\n%s", err, &output)
		}
		return nil
	}
	err = together(ctx, log, buildEtcd, func(ctx context.Context, log io.Writer) (err error) {
		if base, err = baseImage(ctx, docker, suite, log); err != nil {
			return err
		}
		fmt.Fprintln(log, "testbed: installing the servers on", base)
		return build("debian", suite)
	})
	if err != nil {
		return err
	}
	etcd, err := etcdPath()
	if err = errors.Join(err, copyInto(dir, etcd)); err != nil {
		return err
	}
	return build("testbed", tag[len(imageRepo+":"):])
}

// baseImage returns Debian's own image or, where that cannot be pulled, one
// made from Debian's packages.
func baseImage(ctx context.Context, docker *testcontainers.DockerProvider, suite string, log io.Writer) (string, error) {
	official, own := "debian:"+suite+"-slim", imageRepo+"-base:"+suite
	if hasImage(ctx, docker, own) {
		return own, nil
	}
	if hasImage(ctx, docker, official) || pull(ctx, docker.Client(), official) == nil {
		return official, nil
	}
	fmt.Fprintf(log, "testbed: %s cannot be pulled: making %s with mmdebstrap\n", official, own)
	if _, err := exec.LookPath("mmdebstrap"); err != nil {
		if err := aptInstall(ctx, log, "mmdebstrap"); err != nil {
			return "", err
		}
	}
	root, err := os.CreateTemp("", "dlock-testbed-*.tar")
	if err != nil {
		return "", err
	}
	defer os.Remove(root.Name())
	defer root.Close()
	if err := run(exec.CommandContext(ctx, "mmdebstrap", "--variant=apt", "--dpkgopt=force-unsafe-io", suite, root.Name())); err != nil {
		return "", err
	}
	progress, err := docker.Client().ImageImport(ctx, client.ImageImportSource{Source: root, SourceName: "-"}, own, client.ImageImportOptions{})
	if err != nil {
		return "", err
	}
	defer progress.Close()
	if out, _ := io.ReadAll(progress); !hasImage(ctx, docker, own) {
		return "", fmt.Errorf("import %s: %s", own, out)
	}
	return own, nil
}

// pull tries once, where testcontainers would retry for minutes.
func pull(ctx context.Context, docker client.APIClient, image string) error {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Minute)
	defer cancel()
	progress, err := docker.ImagePull(ctx, image, client.ImagePullOptions{})
	if err != nil {
		return err
	}
	defer progress.Close()
	return progress.Wait(ctx)
}

func hasImage(ctx context.Context, docker *testcontainers.DockerProvider, tag string) bool {
	_, err := docker.Client().ImageInspect(ctx, tag)
	return err == nil
}

func copyInto(dir, file string) error {
	data, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, filepath.Base(file)), data, 0o755)
}
