package dlock

import (
	"errors"
	"fmt"
	"time"
	"unicode/utf8"

	"github.com/dlock/dlock/backend"
)

// Mode says whom a hold shares its name with.
type Mode = backend.Mode

// The modes of a hold.
const (
	Write  = backend.Write  // nobody
	Read   = backend.Read   // other readers
	Permit = backend.Permit // other holders of the semaphore
)

const (
	maxName = 1024
	forever = time.Duration(-1)
)

// A lock is what every kind of Locker comes down to: names, a mode and options.
// It never changes. See acquire.go for what taking one does.
type lock struct {
	client  *Client
	names   []string // sorted
	first   int      // the name that Lease.Token speaks of
	mode    Mode
	permits int
	label   string

	maxWait, maxHold time.Duration
	reentrant        bool
	explainBusy      bool
	cohort           int

	err error // why it cannot be taken
}

func (c *Client) newLock(mode Mode, names ...string) lock {
	l := lock{client: c, names: names, mode: mode, label: c.owner.Label, maxWait: forever}
	for i := 0; i < len(names) && l.err == nil; i++ {
		l.err = checkName(names[i])
	}
	return l
}

func checkName(name string) error {
	switch {
	case name == "":
		return fmt.Errorf("%w: it is empty", ErrInvalidName)
	case len(name) > maxName:
		return fmt.Errorf("%w: it has %d bytes, and the most is %d", ErrInvalidName, len(name), maxName)
	case !utf8.ValidString(name):
		return fmt.Errorf("%w: it is not UTF-8", ErrInvalidName)
	}
	return nil
}

func (l lock) with(opts []LockOption) lock {
	for _, opt := range opts {
		if opt == nil {
			l.err = errors.New("dlock: a LockOption is nil")
		} else if l.err == nil {
			l.err = opt(&l)
		}
	}
	return l
}
