//go:build unix

package main

import (
	"bytes"
	"errors"
	"os"
	"os/signal"
	"runtime"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/spf13/cobra"
)

const (
	guardCommand = "__guard"
	// backlog is how many stops and signals wait for a dlock that is not reading.
	backlog = 32
)

// A guard is a second process, between dlock and the command:
//
//	dlock ── dlock __guard ── command ── whatever that starts
//
// It has no other child and adopts the command's orphans, so its descendants are
// exactly what the command has started, and stay so when dlock dies. It signals
// them for dlock, and kills them when dlock cannot say so: at once if dlock
// dies, and at the deadline if dlock is stopped or hangs.
type guard struct {
	tree    tree
	command int          // its pid, until it has ended
	reports chan message // to dlock, so that a full socket never delays a kill
}

// startGuard starts a guard for the command at path, and waits until it is ready.
func startGuard(path string, argv, env []string) (pid int, l link, err error) {
	self, err := executable()
	if err != nil {
		return 0, l, err
	}
	// The guard inherits its end under the number that it has here. A fixed
	// number would replace a descriptor that the caller meant for the command.
	ends, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	if err != nil {
		return 0, l, err
	}
	syscall.CloseOnExec(ends[0])
	pid, err = syscall.ForkExec(self, append([]string{os.Args[0], guardCommand, strconv.Itoa(ends[1]), path}, argv...), &syscall.ProcAttr{
		Env:   env,
		Files: []uintptr{0, 1, 2},
		Sys:   &syscall.SysProcAttr{Setpgid: true}, // out of reach of signals to dlock's job
	})
	_ = syscall.Close(ends[1])
	l = newLink(ends[0])
	if _, ready := <-l.received; err == nil && !ready {
		err = errors.New("it ended at once")
	}
	return pid, l, err
}

func hiddenCommands() []*cobra.Command {
	return []*cobra.Command{{
		Use: guardCommand + " FD PATH ARG...", Hidden: true, DisableFlagParsing: true, Args: cobra.MinimumNArgs(3),
		RunE: func(_ *cobra.Command, args []string) error {
			fd, err := strconv.Atoi(args[0])
			if err == nil {
				syscall.CloseOnExec(fd)
				standGuard(newLink(fd), args[1], args[2:])
			}
			return err
		},
	}}
}

func standGuard(dlock link, path string, argv []string) {
	runtime.LockOSThread() // see dieWithParent
	signals, children := catchEndings(), make(chan os.Signal, 1)
	catch(signals, passedOn...)
	signal.Notify(children, syscall.SIGCHLD)

	g := &guard{tree: tree{adopts: adoptOrphans()}, reports: make(chan message, 2*backlog)}
	var reporting sync.WaitGroup
	reporting.Go(func() {
		for m := range g.reports {
			dlock.send(m.Kind, m.Value)
		}
	})
	defer reporting.Wait()
	defer close(g.reports)

	g.report(guardReady, 0)
	deadline := <-dlock.received
	order, ok := <-dlock.received
	if !ok {
		return
	}
	// dlock may have been stopped between its look at the lease and its order.
	err := error(syscall.ETIMEDOUT)
	if until(deadline) > 0 {
		g.command, err = startCommand(path, argv, order.Value == 1)
	}
	if errno, failed := errors.AsType[syscall.Errno](err); failed {
		g.report(commandFailed, int64(errno))
	} else {
		g.tree.group = group(g.command)
		g.report(commandStarted, int64(g.command))
		g.watch(dlock.received, time.After(until(deadline)), signals, children)
	}
	g.report(treeEnded, 0)
}

func until(deadline message) time.Duration { return time.Until(time.Unix(0, deadline.Value)) }

// startCommand starts a process in a group of its own. Like execvp, it gives a
// script that has no #! line to the shell.
func startCommand(path string, argv []string, foreground bool) (int, error) {
	attr := &syscall.ProcAttr{Env: os.Environ(), Files: []uintptr{0, 1, 2}, Sys: &syscall.SysProcAttr{Setpgid: true}}
	dieWithParent(attr.Sys)
	if foreground {
		t := openTerminal()
		defer t.close()
		attr.Sys.Foreground, attr.Sys.Ctty = true, int(t.file.Fd())
	}
	pid, err := syscall.ForkExec(path, argv, attr)
	if errors.Is(err, syscall.ENOEXEC) && isText(path) {
		return syscall.ForkExec("/bin/sh", append([]string{"sh", "--", path}, argv[1:]...), attr)
	}
	return pid, err
}

// isText tells a script from a program for another machine by its first line.
func isText(path string) bool {
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	head := make([]byte, 128)
	n, _ := file.Read(head) // an empty file is a script too
	line, _, _ := bytes.Cut(head[:n], []byte("\n"))
	return !bytes.Contains(line, []byte{0})
}

// watch returns when no process of the tree is left.
func (g *guard) watch(orders <-chan message, deadline <-chan time.Time, signals, children <-chan os.Signal) {
	var poll <-chan time.Time
	for pause := firstPoll; ; {
		select {
		case o, ok := <-orders:
			switch {
			case !ok || o == message{orderSignal, int64(syscall.SIGKILL)}:
				g.kill(orders)
				return
			case o.Kind == orderSignal:
				g.tree.signal(syscall.Signal(o.Value))
			case o.Kind == orderSignalOthers:
				g.tree.signalExcept(g.tree.group, syscall.Signal(o.Value))
			default:
				deadline = time.After(until(o))
			}
		case <-deadline:
			g.kill(orders)
			return
		case s := <-signals:
			g.mention(guardSignalled, s.(syscall.Signal))
		case <-children:
		case <-poll:
			pause = min(2*pause, lastPoll)
		}
		// With no child left, there is no descendant to look for.
		g.tree.adopts = reap(g.changed) && g.tree.adopts
		if g.command == 0 {
			if !g.tree.alive() {
				return
			}
			poll = time.After(pause)
		}
	}
}

// kill can take long, since a process of another user may have to end by itself.
// Orders no longer matter, but dlock must not block on giving them.
func (g *guard) kill(orders <-chan message) {
	go func() {
		for range orders {
		}
	}()
	g.tree.destroy(g.changed)
	reap(g.changed)
}

func (g *guard) changed(pid int, status syscall.WaitStatus) {
	switch {
	case status.Stopped():
		// While the command lives it speaks for its group, or one Ctrl-Z would count twice.
		if id, _ := syscall.Getpgid(pid); group(id) == g.tree.group && (pid == g.command || g.command == 0) {
			g.mention(commandStopped, status.StopSignal())
		}
	case pid == g.command:
		g.command = 0
		g.report(commandExited, int64(status))
	}
}

// report is for what happens once. There is always room for it.
func (g *guard) report(kind messageKind, value int64) { g.reports <- message{kind, value} }

// mention is for what can happen without end, and drops what is over the backlog.
func (g *guard) mention(kind messageKind, s syscall.Signal) {
	if len(g.reports) < backlog {
		g.report(kind, int64(s))
	}
}
