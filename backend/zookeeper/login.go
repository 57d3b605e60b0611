package zookeeper

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/go-zookeeper/zk"

	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/backend/zookeeper/internal/session"
	"github.com/dlock/dlock/internal/outage"
)

const (
	maxLogins = 32
	// loginSpacing keeps a crowd of refused requests from asking for the password each.
	loginSpacing = 100 * time.Millisecond
)

// logins are the client's credentials, past and present.
//
// A server has no passwords. Each node's ACL has a hash of those that open it, and
// a connection can present any number. So after a rotation the client presents the
// old ones too, for the nodes that were made under them.
type logins struct {
	stale chan struct{} // full if the credentials should be asked for again

	mu    sync.Mutex
	known []session.Login // the present one is last; replaced, never changed
	given []zk.ACL        // to new nodes; replaced, never changed
}

func (l *logins) all() []session.Login {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.known
}

func (l *logins) acl() []zk.ACL {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.given
}

func (l *logins) askSoon() { signal(l.stale) }

// add makes a login the present one.
func (l *logins) add(user, password string) error {
	if user == "" && password == "" {
		return nil
	}
	if user == "" || password == "" || strings.Contains(user, ":") {
		return errors.New("credentials need both a user name, without a colon, and a password")
	}
	login := session.Login{User: user, Password: password}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.known = append(slices.DeleteFunc(slices.Clone(l.known), func(old session.Login) bool { return old == login }), login)
	if len(l.known) > maxLogins {
		l.known = slices.Delete(l.known, 1, 2) // the first may be the one that made the prefix
	}
	return nil
}

// inherit sets the ACL of new nodes, given that of the prefix's node. Besides the
// present login, it admits the other passwords that the prefix admits for the same
// user, since other clients can be ahead in a rotation or behind. If the prefix
// names none, it admits the previous login.
func (l *logins) inherit(prefix []zk.ACL) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.known) == 0 {
		l.given = zk.WorldACL(zk.PermAll)
		return
	}
	digest := func(i int) []zk.ACL { return zk.DigestACL(zk.PermAll, l.known[i].User, l.known[i].Password) }
	present := digest(len(l.known) - 1)
	others := slices.DeleteFunc(prefix, func(entry zk.ACL) bool {
		user, hash, _ := strings.Cut(entry.ID, ":")
		hidden := hash == "x" // from a reader without the admin right
		return entry.Scheme != "digest" || hidden || !slices.ContainsFunc(l.known, func(own session.Login) bool { return own.User == user })
	})
	if len(others) == 0 && len(l.known) > 1 {
		others = digest(len(l.known) - 2)
	}
	l.given = slices.Concat(present, slices.DeleteFunc(others, func(entry zk.ACL) bool { return entry.ID == present[0].ID }))
}

// aclBytes is more than an ACL takes in a request.
func aclBytes(acl []zk.ACL) (n int) {
	for _, entry := range acl {
		n += len(entry.Scheme) + len(entry.ID) + 16
	}
	return n
}

// followLogins asks for the credentials after each reconnect and each refusal, and
// keeps the ACL of new nodes in step with the prefix's. It runs beside the session,
// so that a slow or broken source of credentials costs no lease.
func (c *client) followLogins(secrets *backend.URL) {
	for outage.Sleep(c.life, loginSpacing) {
		select {
		case <-c.logins.stale:
			ctx, cancel := context.WithTimeout(c.life, outage.Limit)
			if user, password, err := secrets.Login(ctx); err == nil {
				_ = c.logins.add(user, password) // the known ones stand, and the next refusal asks again
			}
			cancel()
		case <-time.After(c.upkeep()):
		case <-c.life.Done():
			return
		}
		if conn := c.session.Last(); conn.Present(c.logins.all()) == nil {
			c.readACL(c.life, conn)
		}
	}
}

// readACL follows the ACL of the prefix's node, if that can be read.
func (c *client) readACL(ctx context.Context, conn *session.Conn) {
	if len(c.logins.all()) == 0 {
		return
	}
	if acl, err := conn.Urgent.ACL(ctx, cmp.Or(c.root, "/")); err == nil || errors.Is(err, zk.ErrNoAuth) {
		c.logins.inherit(acl)
	}
}
