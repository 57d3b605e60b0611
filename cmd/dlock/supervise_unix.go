//go:build unix

package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"time"
)

// echoTime is how far apart dlock and its guard can get a signal that was sent
// to both, as by "pkill -f", for it to be passed on once.
const echoTime = 250 * time.Millisecond

// passedOn are the signals that go to the command, beside those of catchEndings.
var passedOn = []os.Signal{syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGALRM, syscall.SIGWINCH, syscall.SIGTSTP}

// A supervisor keeps a command, and all that it starts, within a lease. It
// decides, and its guard acts.
type supervisor struct {
	lease    hold
	grace    time.Duration
	terminal *terminal
	guard    link
	guardPID int
	tree     tree // to kill it if the guard dies

	end         ending
	failed      error // why the command could not be started
	finished    bool  // the guard has seen the last process end
	interrupted bool  // dlock has passed on an INT
	suspending  bool  // dlock has passed on a TSTP
	lastSignal  arrival
}

// An arrival is a signal as dlock or its guard got it.
type arrival struct {
	signal  syscall.Signal
	atGuard bool
	at      time.Time
}

// supervise runs cmd, and returns only when nothing that it started is left.
// Nothing is printed on the way to a kill, since a write can block.
func supervise(cmd *exec.Cmd, lease hold, grace time.Duration, signals chan os.Signal) (ending, error) {
	s := &supervisor{lease: lease, grace: grace, terminal: openTerminal()}
	defer s.terminal.close()
	// A shell that execs dlock leaves it its children, whose orphans could not be
	// told from the command's.
	s.tree.adopts = !reap(s.childChanged) && adoptOrphans()
	children := make(chan os.Signal, 1)
	signal.Notify(children, syscall.SIGCHLD)
	catch(signals, passedOn...)
	catch(signals, syscall.SIGCONT)
	defer signal.Ignore(syscall.SIGTSTP)

	var err error
	s.guardPID, s.guard, err = startGuard(cmd.Path, cmd.Args, cmd.Environ())
	if err != nil {
		return ending{}, fmt.Errorf("starting the guard process: %w", err)
	}
	signal.Ignore(syscall.SIGTTOU) // to take the terminal back; any sooner, the command would inherit this
	if err := lease.Err(); err != nil {
		return ending{}, err // the guard ends with dlock
	}
	s.arm()
	if s.terminal.offer() {
		s.guard.send(orderStart, 1)
	} else {
		s.guard.send(orderStart, 0)
	}
	s.watch(signals, children)
	defer s.terminal.reclaim()

	if s.guardPID != 0 { // so that the command's CPU time counts as dlock's
		_, _ = syscall.Wait4(s.guardPID, nil, 0, nil)
	}
	switch {
	case !s.finished:
		s.tree.destroy(s.childChanged)
		return ending{}, &failure{exitSignal + int(syscall.SIGKILL), errors.New("the guard process died, so the command was killed")}
	case s.failed != nil:
		return ending{}, cannotStart(cmd.Path, s.failed)
	}
	return s.end, nil
}

// killTime leaves the command two thirds of the grace period, and the kernel the rest.
func (s *supervisor) killTime() time.Time { return s.lease.ValidUntil().Add(-s.grace / 3) }

func (s *supervisor) arm() { s.guard.send(orderDeadline, s.killTime().UnixNano()) }

func (s *supervisor) signal(sig syscall.Signal) { s.guard.send(orderSignal, int64(sig)) }

// watch returns when the guard has ended.
func (s *supervisor) watch(signals, children <-chan os.Signal) {
	rearm := time.NewTicker(max(s.grace/3, time.Millisecond))
	defer rearm.Stop()
	lost := s.lease.Context().Done()
	var kill, poll, notice <-chan time.Time
	for {
		select {
		case <-rearm.C:
			_ = s.lease.Err() // notices a suspend of the machine, which timers sleep through
			s.arm()
		case <-lost:
			// A broken lease can stay valid for long, and somebody is waiting. The
			// wall clock is the one that counts a suspend.
			left := min(s.grace*2/3, time.Until(s.killTime()), time.Until(s.killTime().Round(0)))
			lost, kill = nil, time.After(left)
			if left > 0 {
				s.signal(syscall.SIGTERM)
				s.signal(syscall.SIGCONT) // or a stopped process would not see it
			}
		case <-kill:
			s.signal(syscall.SIGKILL)
		case sig := <-signals:
			s.arrived(arrival{sig.(syscall.Signal), false, time.Now()})
		case <-children:
			reap(s.childChanged)
		case m, ok := <-s.guard.received:
			if !ok {
				return
			}
			if s.heard(m); m.Kind == commandExited {
				poll, notice = time.Tick(lastPoll), time.After(noticeAfter)
			}
		case <-notice:
			if lost != nil && isTerminal(os.Stderr) {
				go say("the command has ended; holding the lock for what it left running")
			}
		case <-poll:
			s.terminal.reclaim() // or Ctrl-C would reach nobody
			if !s.tree.group.alive() {
				s.tree.group = 0
			}
		}
	}
}

func (s *supervisor) heard(m message) {
	switch m.Kind {
	case guardSignalled: // to the command, the guard is $PPID
		s.arrived(arrival{syscall.Signal(m.Value), true, time.Now()})
	case commandStarted:
		s.tree.group = group(m.Value)
	case commandFailed:
		s.failed = syscall.Errno(m.Value)
	case commandStopped:
		s.stopped(syscall.Signal(m.Value))
	case commandExited:
		s.ended(syscall.WaitStatus(m.Value))
	case treeEnded:
		s.finished = true
	}
}

func (s *supervisor) childChanged(pid int, status syscall.WaitStatus) {
	switch {
	case pid != s.guardPID:
	case status.Stopped(): // it could kill nothing
		_ = syscall.Kill(pid, syscall.SIGCONT)
	default:
		s.guardPID = 0
	}
}

func (s *supervisor) arrived(a arrival) {
	last := s.lastSignal
	if a.signal == last.signal && a.atGuard != last.atGuard && a.at.Sub(last.at) < echoTime {
		return
	}
	s.lastSignal = a
	s.forward(a.signal)
}

func (s *supervisor) forward(sig syscall.Signal) {
	switch sig {
	case syscall.SIGINT:
		s.interrupted = true
	case syscall.SIGTSTP:
		s.suspending = true
	case syscall.SIGCONT:
		if s.lease.Err() != nil { // it must not run on without the lock
			return
		}
		s.suspending = false
		if s.terminal.interactive {
			s.terminal.giveTo(s.tree.group)
		}
	}
	s.end.cancelled = s.end.cancelled || cancels(sig)
	s.signal(sig)
}

func (s *supervisor) ended(status syscall.WaitStatus) {
	if !status.Signaled() {
		if code := status.ExitStatus(); code != 0 {
			s.end.status = &failure{code: code}
		}
		return
	}
	typed := status.Signal() == syscall.SIGINT && !s.interrupted && s.terminal.heldBy(s.tree.group)
	s.end.status = &interruption{signal: status.Signal(), typed: typed}
	if typed {
		s.end.cancelled = true
		s.guard.send(orderSignalOthers, int64(syscall.SIGINT)) // the terminal told only the command's group
	}
}

// stopped does for the command the job control that the user's shell cannot,
// since the shell knows only dlock's process group.
func (s *supervisor) stopped(sig syscall.Signal) {
	switch {
	case sig == syscall.SIGSTOP || s.terminal.file == nil:
	case sig != syscall.SIGTSTP && s.terminal.giveTo(s.tree.group): // it wants the terminal
		s.signal(syscall.SIGCONT)
	case underJobControl():
		s.signal(syscall.SIGTSTP)
		s.terminal.takeFrom(s.tree.group)
		say("suspended, and not renewing the lock: resume within %v, or the command is killed", (time.Until(s.lease.ValidUntil()) - s.grace).Truncate(time.Second))
		job := 0
		if s.suspending { // the rest of the job has had its own TSTP
			job = os.Getpid()
		}
		_ = syscall.Kill(job, syscall.SIGSTOP)
	case sig == syscall.SIGTSTP: // there is no shell to resume it
		s.forward(syscall.SIGCONT)
	}
}

// cannotStart explains an error that came after the file had been found.
func cannotStart(path string, err error) error {
	if _, missing := os.Stat(path); errors.Is(err, syscall.ENOENT) && missing == nil {
		err = fmt.Errorf("its interpreter: %w (check the #! line, and that it ends with no carriage return)", err)
	}
	return cannotRun(fmt.Errorf("%s: %w", plain(path), err))
}
