package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/backend"
)

const (
	noticeAfter = 300 * time.Millisecond // keeps a short wait quiet
	maxPermits  = 10_000                 // as Client.Semaphore has it
)

type runner struct {
	name                   string
	argv                   []string
	nonblock, shared       bool
	wait, minHold, maxHold duration
	busyCode               uint8
	permits                int

	complaints throttle
}

func newRun() *cobra.Command {
	var r runner
	cmd := &cobra.Command{
		Use:   "run [flags] NAME -- COMMAND [ARG...]",
		Short: "Run a command under a lock",
		Long: `Run a command under a lock, as flock does on one machine.

No shell is involved. The command gets DLOCK_NAME and the fencing token
DLOCK_TOKEN. The lock is held until everything that it started has ended, except
what it started with setsid. If the lock is lost, they all get TERM, then KILL,
before anyone else is granted it.

A DURATION is a number of seconds, or has units: 0.5, 90s, 1h30m.

The exit code is the command's, or:
  64   bad command line         76   the lock was lost
  69   backend unreachable      78   bad URL, or the backend refused
  70   any other failure        126  the command cannot be run
  75   busy (see -E)            127  the command was not found`,
		Example: `  # One deploy at a time; give up after five minutes.
  dlock run -w 5m deploy -- ./deploy.sh production

  # In every host's crontab: one runs it, and the others quietly do not.
  dlock run -n -E 0 --min-hold 30s nightly-report -- ./report

  # At most three at once, for at most an hour each.
  dlock run --permits 3 --max-hold 1h backups -- ./backup`,
		Args: r.parse,
		RunE: action(r.run),
	}
	flags := cmd.Flags()
	flags.BoolVarP(&r.nonblock, "nonblock", "n", false, "do not wait for a busy lock")
	flags.VarP(&r.wait, "wait", "w", "wait at most this long (default for ever)")
	flags.BoolVarP(&r.shared, "shared", "s", false, "take a read lock, which admits other readers")
	flags.Uint8VarP(&r.busyCode, "conflict-exit-code", "E", exitBusy, "exit with `CODE` if the lock is busy; 0 also prints nothing")
	flags.IntVar(&r.permits, "permits", 0, "take one of `N` permits of a semaphore")
	flags.Var(&r.maxHold, "max-hold", "stop the command this long after the grant")
	flags.Var(&r.minHold, "min-hold", "keep the lock this long after the grant, even if the command has ended")
	cmd.MarkFlagsMutuallyExclusive("nonblock", "wait")
	cmd.MarkFlagsMutuallyExclusive("shared", "permits")
	return cmd
}

func (r *runner) parse(cmd *cobra.Command, args []string) error {
	switch dash := cmd.ArgsLenAtDash(); {
	case dash == 1 && len(args) > 1:
		r.name, r.argv = args[0], args[1:]
	case dash == 0 && len(args) > 2 && args[1] == "--": // a name that starts with a dash
		r.name, r.argv = args[0], args[2:]
	default:
		return errors.New("want one NAME, then --, then a command: dlock run NAME -- COMMAND")
	}
	switch {
	case cmd.Flags().Changed("permits") && (r.permits < 1 || r.permits > maxPermits):
		return errors.New("--permits must be from 1 to 10,000")
	case r.maxHold.given && r.maxHold.value <= r.minHold.value:
		return errors.New("--max-hold must be more than zero, and more than --min-hold")
	}
	return nil
}

func (r *runner) run(_ *cobra.Command, u *backend.URL, _ []string) error {
	deadline := time.Now().Add(r.wait.value)
	if _, err := r.command(); err != nil { // before a long wait, not after it
		return cannotRun(err)
	}
	// The arguments stay out of the label, since they can hold secrets.
	label := fmt.Sprintf("%.64s", strings.ToValidUTF8(filepath.Base(r.argv[0]), "?"))

	var s *session
	var lease *dlock.Lease
	signals := catchEndings()
	catch(make(chan os.Signal, 1), syscall.SIGPIPE) // a message that nobody reads must not end the run
	err := untilSignal(signals, func(ctx context.Context) (err error) {
		if s, err = connectBy(ctx, deadline, r.sayWhy, u, dlock.WithLabel(label), dlock.WithObserver(r.observe)); err == nil {
			lease, err = r.acquire(ctx, s.Client, deadline)
		}
		return err
	})
	if s != nil {
		defer s.Close()
	}
	if lease == nil {
		return err
	}
	if err == nil {
		err = r.hold(lease, s.info.GracePeriod(), signals)
	}
	switch failed := lease.Unlock(); {
	case errors.Is(failed, dlock.ErrLost):
		return fmt.Errorf("%s: %w", plain(r.name), failed)
	case failed != nil: // the work was done under the lock, so its exit code stands
		say("releasing %s: %s", plain(r.name), reason(failed))
	}
	return err
}

// command looks the program up as a shell does, so "." in PATH counts.
func (r *runner) command() (*exec.Cmd, error) {
	path, err := exec.LookPath(r.argv[0])
	if err != nil && !errors.Is(err, exec.ErrDot) {
		return nil, err
	}
	return &exec.Cmd{Path: path, Args: r.argv, Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr}, nil
}

func (r *runner) observe(_ context.Context, e dlock.Event) {
	if e.Kind == dlock.EventRetry {
		r.sayWhy(e.Err)
	}
}

// sayWhy tells of an error that the wait goes on after.
func (r *runner) sayWhy(err error) {
	if r.complaints.allow() {
		say("still trying for %s: %s", plain(r.name), reason(err))
	}
}

func (r *runner) acquire(ctx context.Context, c *dlock.Client, deadline time.Time) (*dlock.Lease, error) {
	if isTerminal(os.Stderr) {
		waiting, stop := context.WithCancel(ctx)
		var notice sync.WaitGroup
		notice.Go(func() { r.sayWhoHolds(waiting, c) })
		defer notice.Wait()
		defer stop()
	}
	lease, err := r.locker(c, deadline).Lock(ctx)
	switch {
	case errors.Is(err, dlock.ErrBusy) && r.busyCode == 0:
		return nil, &failure{}
	case errors.Is(err, dlock.ErrBusy):
		return nil, &failure{int(r.busyCode), fmt.Errorf("%s is busy", plain(r.name))}
	}
	return lease, err
}

func (r *runner) locker(c *dlock.Client, deadline time.Time) dlock.Locker {
	var opts []dlock.LockOption
	if r.nonblock || r.wait.given {
		opts = append(opts, dlock.MaxWait(max(time.Until(deadline), 0))) // connecting was part of the wait
	}
	if r.maxHold.given {
		opts = append(opts, dlock.MaxHold(r.maxHold.value))
	}
	switch {
	case r.permits > 0:
		return c.Semaphore(r.name, r.permits, opts...)
	case r.shared:
		return c.RWMutex(r.name, opts...).RLocker()
	}
	return c.Mutex(r.name, opts...)
}

func (r *runner) sayWhoHolds(ctx context.Context, c *dlock.Client) {
	select {
	case <-time.After(noticeAfter):
	case <-ctx.Done():
		return
	}
	state, err := inspect(ctx, c, r.name)
	switch {
	case ctx.Err() != nil:
	case err != nil || len(state.Holders) == 0:
		say("waiting for %s", plain(r.name))
	default:
		say("waiting for %s, held by %s", plain(r.name), plain(state.heldBy()))
	}
}

// hold runs the command, and returns when the lock may be released.
func (r *runner) hold(lease *dlock.Lease, grace time.Duration, signals chan os.Signal) error {
	earliest := time.After(r.minHold.value)
	cmd, err := r.command() // again, since the last holder may have moved it
	if err != nil {
		return cannotRun(err)
	}
	cmd.Env = append(os.Environ(), "DLOCK_NAME="+r.name, fmt.Sprint("DLOCK_TOKEN=", lease.Token()))
	end, err := supervise(cmd, lease, grace, signals)
	if err != nil {
		return err
	}
	for waiting := !end.cancelled; waiting; {
		select {
		case <-earliest:
			waiting = false
		case <-lease.Context().Done():
			waiting = false
		case s := <-signals:
			waiting = !cancels(s)
		}
	}
	return end.status
}

// An ending is how a command that was started came to an end.
type ending struct {
	status    error // nil, a *failure or an *interruption
	cancelled bool  // someone asked for it, and will not want to sit out --min-hold
}

func cannotRun(err error) error {
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		return &failure{exitNotFound, err}
	}
	return &failure{exitCannotRun, err}
}

// duration is a flag that also takes bare seconds, as flock's does.
type duration struct {
	value time.Duration
	given bool
}

func (d *duration) Set(text string) error {
	text = strings.ToLower(strings.TrimSpace(text))
	if _, err := strconv.ParseFloat(text, 64); err == nil {
		text += "s"
	}
	value, err := time.ParseDuration(text)
	if err != nil || value < 0 {
		return errors.New("want seconds or a duration, such as 0.5, 90s or 1h30m")
	}
	*d = duration{value, true}
	return nil
}

func (d *duration) String() string {
	if !d.given {
		return ""
	}
	return d.value.String()
}

func (*duration) Type() string { return "DURATION" }
