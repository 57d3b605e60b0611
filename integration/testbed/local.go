package testbed

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"syscall"
	"time"
)

type localSite struct{}

func (localSite) close(context.Context) error { return nil }

func (localSite) newHost(context.Context, int) (host, error) {
	h, err := newLocalHost()
	if err != nil {
		return nil, err
	}
	return h, nil
}

// A localHost is a folder and a process group. The group's leader is a janitor
// that waits for its input to close, as it does when this process dies, and
// then removes both.
type localHost struct {
	dir      string
	janitor  *exec.Cmd
	lifeline io.Closer
}

const janitorScript = `trap '' HUP; timeout "$1" cat
	` + killScript + `
	rm -rf "$2"; kill -KILL 0`

func newLocalHost() (*localHost, error) {
	dir, err := os.MkdirTemp("", "dlock-testbed-")
	if err != nil {
		return nil, err
	}
	h := &localHost{dir: dir, janitor: exec.Command("sh", "-c", janitorScript, "sh", fmt.Sprint(lifetime.Seconds()), dir)}
	h.janitor.Dir = dir
	h.janitor.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if h.lifeline, err = h.janitor.StdinPipe(); err == nil {
		err = h.janitor.Start()
	}
	if err != nil {
		return nil, errors.Join(err, os.Remove(dir))
	}
	return h, nil
}

func (h *localHost) ip() string { return loopback }

func (h *localHost) execBrief(ctx context.Context, args ...string) (string, error) {
	return h.exec(ctx, args...)
}

func (h *localHost) exec(ctx context.Context, args ...string) (string, error) {
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.Dir = h.dir
	// No more of the environment, lest ETCD_* or the like reconfigure a server.
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "HOME=" + h.dir, "LANG=C.UTF-8", classPath}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pgid: h.janitor.Process.Pid}
	cmd.WaitDelay = 5 * time.Second
	out, err := cmd.CombinedOutput()
	return string(out), err
}

func (h *localHost) close(context.Context) error {
	err := h.lifeline.Close()
	_ = h.janitor.Wait() // it ends by killing its own group
	return errors.Join(err, os.RemoveAll(h.dir))
}

// findLocal checks that the release's server is installed on this machine.
func (r *release) findLocal() (err error) {
	if r.program == currentEtcd {
		if r.program, err = etcdPath(); err != nil {
			return err
		}
	}
	if _, err = exec.LookPath(r.program); err == nil && r.program == "java" {
		_, err = os.Stat(jars + "zookeeper.jar")
	}
	if err != nil {
		return fmt.Errorf("%w: no container engine is in use, and a server is missing: %w", ErrNotPrepared, err)
	}
	return nil
}
