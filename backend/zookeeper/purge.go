package zookeeper

import (
	"context"
	"errors"

	"github.com/go-zookeeper/zk"

	"github.com/dlock/dlock/backend/zookeeper/internal/session"
	"github.com/dlock/dlock/internal/ability"
	"github.com/dlock/dlock/internal/outage"
)

var _ ability.Purger = (*client)(nil)

// Purge deletes the root, which the prefix's last slash makes the prefix's own, and
// the empty nodes above it that were made for it.
func (c *client) Purge(ctx context.Context) error {
	if err := ability.CheckScratch(*c.info.Prefix); err != nil {
		return err
	}
	var made []string
	err := c.briefly(ctx, func(ctx context.Context, conn *session.Conn) (err error) {
		made, err = madeWith(ctx, conn, c.root)
		return err
	})
	if err == nil {
		err = c.deleteTree(ctx, c.root)
	}
	for _, path := range made {
		if err == nil {
			err = session.Ignore(c.deleteNode(ctx, path), zk.ErrNotEmpty) // a real client has come since
		}
	}
	return err
}

// madeWith returns the ancestors of path that one makeRoot made together with it,
// deepest first. Their transactions follow each other, where a node that anyone else
// made has at least the start of a session after it. Another client's write in between
// hides one, which then stays.
func madeWith(ctx context.Context, conn *session.Conn, path string) (made []string, err error) {
	child, err := conn.Stat(ctx, path)
	for path, _ = split(path); path != "" && child != nil; path, _ = split(path) {
		parent, err := conn.Stat(ctx, path)
		if parent == nil || parent.Czxid+1 != child.Czxid {
			return made, session.Ignore(err, zk.ErrNoAuth)
		}
		made, child = append(made, path), parent
	}
	return made, err
}

// deleteTree tries to delete before it lists, since an empty node that another login
// made can be deleted and not listed.
func (c *client) deleteTree(ctx context.Context, path string) error {
	if err := c.deleteNode(ctx, path); !errors.Is(err, zk.ErrNotEmpty) {
		return err
	}
	var children []string
	err := c.briefly(ctx, func(ctx context.Context, conn *session.Conn) (err error) {
		children, _, err = conn.Children(ctx, path)
		return session.Ignore(err, zk.ErrNoNode)
	})
	if err == nil {
		err = each(len(children), 8, func(i int) error { return c.deleteTree(ctx, path+"/"+children[i]) })
	}
	if err != nil {
		return err
	}
	return c.deleteNode(ctx, path)
}

func (c *client) deleteNode(ctx context.Context, path string) error {
	return c.briefly(ctx, func(ctx context.Context, conn *session.Conn) error { return conn.Delete(ctx, path) })
}

// briefly gives one request its time limit.
func (c *client) briefly(ctx context.Context, request func(context.Context, *session.Conn) error) error {
	ctx, cancel := context.WithTimeout(ctx, 2*outage.Limit)
	defer cancel()
	return c.session.Do(ctx, func(conn *session.Conn) error { return request(ctx, conn) })
}
