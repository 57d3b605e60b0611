package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
)

// waitLimit bounds each wait of a test. It is no measure of speed.
const waitLimit = 30 * time.Second

// A shell runs a script in a directory of its own, with dlock on its PATH and
// mem:// as the backend. Descriptor 9 stays open and silent until the test ends,
// so a process that reads it runs until then, and no longer.
type shell struct {
	*exec.Cmd
	t *testing.T
}

// work writes its pid to the file "work", and stays. It notes a TERM in the file
// "warned", and ends on it only if it is given the argument "obey".
const work = `#!/bin/sh
trap 'echo TERM >warned; [ "$1" = obey ] && exit; again=1' TERM
echo $$ >work
again=1; while [ "$again" ]; do again=; read line <&9; done
`

func startShell(t *testing.T, script string) *shell {
	t.Helper()
	dir := t.TempDir()
	self, err := os.Executable()
	must(t, err)
	must(t, os.Symlink(self, filepath.Join(dir, "dlock")))
	in, out, err := os.Pipe()
	must(t, err)
	defer in.Close()

	ctx, cancel := context.WithTimeout(t.Context(), waitLimit)
	// The shell writes the program, since a file that this process has open for
	// writing while another test forks cannot be executed.
	s := &shell{exec.CommandContext(ctx, "sh", "-c", `exec 9<&0 >output 2>&1; printf %s "$0" >worker; chmod +x worker; `+script, work), t}
	s.Dir, s.Stdin = dir, in
	s.Env = append(os.Environ(), beDlock+"=1", "DLOCK_URL=mem://", "PATH="+dir+":"+os.Getenv("PATH"), "GORACE=atexit_sleep_ms=0")
	s.SysProcAttr = &syscall.SysProcAttr{Setsid: true} // away from the terminal of whoever runs the tests
	must(t, s.Start())
	t.Cleanup(func() {
		_ = out.Close()
		cancel()
		_ = s.Wait()
	})
	return s
}

func (s *shell) read(file string) string {
	text, _ := os.ReadFile(filepath.Join(s.Dir, file)) // it may not be there yet
	return string(text)
}

func (s *shell) await(what string, done func() bool) {
	s.t.Helper()
	for deadline := time.Now().Add(waitLimit); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			s.t.Fatalf("timed out waiting until %s; the output was:\n%s", what, s.read("output"))
		}
	}
}

// pid waits for the script to write a pid to the file.
func (s *shell) pid(file string) int {
	s.t.Helper()
	s.await("the file "+file+" has a pid", func() bool { return strings.HasSuffix(s.read(file), "\n") })
	pid, err := strconv.Atoi(strings.TrimSpace(s.read(file)))
	must(s.t, err)
	return pid
}

// exits waits for the end, wants this code as a shell would report it, and returns the output.
func (s *shell) exits(want int) string {
	s.t.Helper()
	_ = s.Wait() // the status says it all
	got, output := s.ProcessState.ExitCode(), s.read("output")
	if status := s.ProcessState.Sys().(syscall.WaitStatus); status.Signaled() {
		got = 128 + int(status.Signal())
	}
	if got != want || strings.Contains(output, "DATA RACE") {
		s.t.Fatalf("exited with %d, want %d:\n%s", got, want, output)
	}
	return output
}

func running(pid int) bool {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	return err == nil && !strings.Contains(string(status), "State:\tZ") && !strings.Contains(string(status), "State:\tX")
}
