package testbed

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"sync"
)

// A tool is compiled on this machine, once in a process, for the nodes that need it.
type tool func() ([]byte, error)

// newTool takes a command that ends in the flag for its output file.
func newTool(command ...string) tool {
	return sync.OnceValues(func() ([]byte, error) {
		if _, err := exec.LookPath(command[0]); err != nil || runtime.GOOS != "linux" {
			return nil, fmt.Errorf("this needs Linux and %s: %w", command[0], errors.ErrUnsupported)
		}
		dir, err := os.MkdirTemp("", "dlock-testbed-")
		if err != nil {
			return nil, err
		}
		defer os.RemoveAll(dir)
		out := filepath.Join(dir, "tool")
		cmd := exec.Command(command[0], append(command[1:], out)...)
		cmd.Dir = source("..")
		cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GOFLAGS=")
		if err := run(cmd); err != nil {
			return nil, err
		}
		return os.ReadFile(out)
	})
}

// install puts the tool in the node's folder.
func (n *Node) install(ctx context.Context, name string, t tool) error {
	data, err := t()
	if err != nil {
		return err
	}
	if local, ok := n.host.(*localHost); ok {
		return os.WriteFile(filepath.Join(local.dir, name), data, 0o755)
	}
	return n.host.(*containerHost).container.CopyToContainer(ctx, data, "/data/"+name, 0o755)
}
