package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/dlock/dlock"
)

const (
	noticeAfter = 300 * time.Millisecond // keeps a short wait quiet
	maxPermits  = 10_000                 // as Client.Semaphore has it
	maxLabel    = 256                    // as dlock.WithLabel has it
)

type runner struct {
	name, label            string
	argv                   []string
	nonblock, shared       bool
	wait, minHold, maxHold duration
	period                 period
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

With --once-per, the command runs unless it has succeeded in this period, on any
host. Periods start on the hour or at midnight, in UTC. A host that finds it
running waits, and takes over if that run fails.

A DURATION is a number of seconds, or has units: 0.5, 90s, 1h30m.

The exit code is the command's, or:
  64   bad command line         76   the lock was lost
  69   backend unreachable      78   bad URL, or the backend refused
  70   any other failure        126  the command cannot be run
  75   busy (see -E)            127  the command was not found`,
		Example: `  # One deploy at a time; give up after five minutes.
  dlock run -w 5m deploy -- ./deploy.sh production

  # In every host's crontab: one runs it each hour, and the others exit 0.
  dlock run --once-per 1h report -- ./report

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
	flags.Var(&r.period, "once-per", "run only if no host has succeeded in this period; makes 0 the default of -E")
	flags.StringVar(&r.label, "label", "", "show others this `TEXT` beside the host and pid (default the command's name)")
	cmd.MarkFlagsMutuallyExclusive("once-per", "min-hold")
	cmd.MarkFlagsMutuallyExclusive("nonblock", "wait")
	cmd.MarkFlagsMutuallyExclusive("shared", "permits", "once-per")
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
	case r.period.given && (r.period.value < minPeriod || r.period.value > maxPeriod):
		return errors.New("--once-per must be from 1s to 8784h, which is a leap year")
	case len(r.label) > maxLabel || !utf8.ValidString(r.label):
		return errors.New("--label must be UTF-8 of at most 256 bytes")
	}
	if !cmd.Flags().Changed("label") { // the arguments stay out of it, since they can hold secrets
		r.label = fmt.Sprintf("%.64s", strings.ToValidUTF8(filepath.Base(r.argv[0]), "?"))
	}
	if r.period.given && !cmd.Flags().Changed("conflict-exit-code") {
		r.busyCode = 0
	}
	return nil
}

func (r *runner) run(_ *cobra.Command, u target, _ []string) error {
	start := time.Now()
	deadline := start.Add(r.wait.value)
	if _, err := r.command(); err != nil { // before a long wait, not after it
		return cannotRun(err)
	}

	var c *dlock.Client
	var lease *dlock.Lease
	signals := catchEndings()
	catch(make(chan os.Signal, 1), syscall.SIGPIPE) // a message that nobody reads must not end the run
	err := untilSignal(signals, func(ctx context.Context) (err error) {
		if c, err = connectBy(ctx, deadline, r.sayWhy, u, dlock.WithLabel(r.label), dlock.WithObserver(r.observe)); err == nil {
			lease, err = r.acquire(ctx, c, deadline)
		}
		return err
	})
	if c != nil {
		defer c.Close()
	}
	if lease == nil {
		return err
	}
	switch _, grace := c.Timing(); {
	case err != nil:
	case r.period.given:
		err = r.oncePer(c, lease, start, signals, func(h hold, env string) error { return r.runUnder(h, grace, signals, env) })
	default:
		err = r.runUnder(lease, grace, signals)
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
	if errors.Is(err, dlock.ErrBusy) {
		return nil, r.busy(err)
	}
	return lease, err
}

// busy is the end of a run that has met a rival.
func (r *runner) busy(err error) error {
	if r.busyCode == 0 {
		return &failure{}
	}
	text := plain(r.name) + " is busy"
	if b, ok := errors.AsType[*dlock.BusyError](err); ok && len(b.Holders) > 0 {
		text += ": held by " + stateOf(r.name, b.Holders).describeHolders()
	}
	return &failure{int(r.busyCode), errors.New(text)}
}

func (r *runner) waitOptions(deadline time.Time) (opts []dlock.LockOption) {
	if r.busyCode != 0 {
		opts = append(opts, dlock.ExplainBusy())
	}
	if r.nonblock || r.wait.given {
		opts = append(opts, dlock.MaxWait(max(time.Until(deadline), 0))) // connecting was part of the wait
	}
	return opts
}

func (r *runner) locker(c *dlock.Client, deadline time.Time) dlock.Locker {
	opts := r.waitOptions(deadline)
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

// A hold is what the command runs under: a [dlock.Lease], or two that are [nested].
type hold interface {
	Context() context.Context
	Err() error
	Token() int64
	ValidUntil() time.Time
}

// runUnder runs the command, and returns when the lock may be released.
func (r *runner) runUnder(lease hold, grace time.Duration, signals chan os.Signal, env ...string) error {
	earliest := time.After(r.minHold.value)
	cmd, err := r.command() // again, since the last holder may have moved it
	if err != nil {
		return cannotRun(err)
	}
	cmd.Env = slices.Concat(os.Environ(), env, []string{"DLOCK_NAME=" + r.name, fmt.Sprint("DLOCK_TOKEN=", lease.Token())})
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
