package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/backend"
)

// Scripts depend on these. They keep to the range of sysexits.h, which few
// commands use, and to the shell's own.
const (
	exitDanger      = 1
	exitUsage       = 64
	exitUnavailable = 69
	exitOther       = 70
	exitBusy        = 75
	exitLost        = 76
	exitRefused     = 78
	exitCannotRun   = 126
	exitNotFound    = 127
	exitSignal      = 128 // plus the signal's number
)

// A failure is an exit code, and what to print with it, if anything.
type failure struct {
	code int
	err  error
}

func (f *failure) Error() string { return fmt.Sprintf("exit code %d: %v", f.code, f.err) }

// An interruption is a signal that ended the wait or the command.
type interruption struct {
	signal syscall.Signal
	// typed means that the terminal sent it to the command alone, in place of
	// the job that dlock is part of.
	typed bool
}

func (i *interruption) Error() string { return i.signal.String() }

func classify(err error) error {
	_, decided := errors.AsType[*failure](err)
	_, interrupted := errors.AsType[*interruption](err)
	switch {
	case err == nil || decided || interrupted:
		return err
	case errors.Is(err, dlock.ErrInvalidName):
		return &failure{exitUsage, err}
	case errors.Is(err, dlock.ErrBusy):
		return &failure{exitBusy, err}
	case errors.Is(err, dlock.ErrLost):
		return &failure{exitLost, err}
	case errors.Is(err, dlock.ErrUnavailable):
		return &failure{exitUnavailable, err}
	case backend.IsPermanent(err):
		return &failure{exitRefused, err}
	}
	return &failure{exitOther, err}
}

func exit(err error) {
	if err == nil {
		return
	}
	if i, ok := errors.AsType[*interruption](err); ok {
		i.raise()
		os.Exit(exitSignal + int(i.signal))
	}
	f, ok := errors.AsType[*failure](err)
	if !ok {
		f = &failure{exitUsage, fmt.Errorf("%s\nRun 'dlock help' for usage", redact(strings.TrimSpace(err.Error())))}
	}
	if f.err != nil {
		say("%s", reason(f.err))
	}
	os.Exit(f.code)
}

// reason is the text of err without the library's prefix, which say adds.
func reason(err error) string { return strings.Replace(err.Error(), "dlock: ", "", 1) }

// catch adds to c those of the signals that are not ignored. One that is, as
// under nohup, stays so for the command too.
func catch(c chan os.Signal, signals ...os.Signal) {
	for _, s := range signals {
		if !signal.Ignored(s) {
			signal.Notify(c, s)
		}
	}
}

func catchEndings() chan os.Signal {
	signals := make(chan os.Signal, 16)
	catch(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT)
	return signals
}

// untilSignal runs fn with a context that the first signal ends.
func untilSignal(signals <-chan os.Signal, fn func(context.Context) error) error {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	var err error
	done := make(chan struct{})
	go func() {
		defer close(done)
		err = fn(ctx)
	}()
	select {
	case <-done:
		return err
	case s := <-signals:
		cancel()
		<-done
		return &interruption{signal: s.(syscall.Signal)}
	}
}
